"""Hold what reaches the other command's model and loss against what reached the cell's, example by example."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from sweepgrad.audit.observers.parameters import moments
from sweepgrad.audit.replay.inputs import Inputs
from sweepgrad.audit.replay.tape import Key, MicroBatch
from sweepgrad.ledger.against import Field
from sweepgrad.runtime.modes import without_our_modes

SAME = 1e-5  # relative. Two ways to normalise a picture round differently.
Rows = Sequence[Tensor]  # each example's values, flattened


class InputMatcher(Inputs):
    def __init__(self, write: Callable[[Any], None], by_index: bool, replaces: bool) -> None:
        """`by_index`: the script was given the cell's indices. If it `replaces`, the cell's values then take the place
        of its own.
        """
        super().__init__()
        self.write, self.by_index, self.replaces = write, by_index, replaces
        self.fed = False  # All of this micro-batch's inputs that were met have the cell's values.
        self._step, self._cells = 0, dict[Key, Rows]()
        self._counterparts: dict[Key, Key] = {}  # of the script's own tensors

    def expect(self, step: int, micro_batches: Sequence[tuple[MicroBatch, int]], rows: range | None) -> None:
        """The next micro-batch stands for these `rows` of the cell's, which come with their sizes."""
        self._step, self._cells, self.fed = step, {}, False
        if not (rows and micro_batches):
            return
        for key in micro_batches[0][0]:
            parts = [_by_example(kept[key], size) if key in kept else None for kept, size in micro_batches]
            found = [part for part in parts if part is not None]
            # Such as positions, or the classes' weights.
            is_constant = len(found) > 1 and all(torch.equal(part, found[0]) for part in found)
            if len(found) == len(parts) and not (is_constant and key[0] != "argument"):
                self._cells[key] = [row for part in found for row in part][rows.start : rows.stop]

    def meet_variable(self, key: Key, tensor: Tensor, shape: Sequence[int]) -> None:
        """Without indices, the script's other names for its own examples must not go on holding those."""
        if not self.by_index and len(tensor) == shape[0]:
            self.meet(key, tensor)

    @without_our_modes()
    def meet(self, key: Key, tensor: Tensor) -> None:
        own = _by_example(tensor.detach(), len(next(iter(self._cells.values()), ())))
        if own is None:
            return
        own = own.to("cpu", copy=True)
        counterpart = self._counterparts.get(key) or self._counterpart(key, own)
        if counterpart not in self._cells:
            return
        self._counterparts[key], cells = counterpart, self._cells[counterpart]
        equal = [_equal(row, its) for row, its in zip(own, cells, strict=True)]
        spreads = [list(map(moments, rows)) for rows in (cells, own)]
        replaced = all(equal) or (self.replaces and self._replace(own, cells, equal))
        if replaced and not all(equal):
            tensor.data = own.reshape(tensor.shape).to(tensor.device)
        if key[0] != "variable":
            self.fed = replaced and (self.fed or key == self.first)
            self.write(
                Field(self._step, _in_words(counterpart), equal, spreads[0], spreads[1], replaced, key == counterpart)
            )

    def _counterpart(self, key: Key, own: Tensor) -> Key | None:
        """The cell's tensor with the same values, or else the same name, or else the first of its kind that is free."""
        taken = [its for one, its in self._counterparts.items() if one[0] == key[0] or key[0] == "operand" != one[0]]
        if not self.by_index:  # A variable and an operand are often one tensor.
            taken = [its for one, its in self._counterparts.items() if one[0] == key[0]]
        alike = [its for its, rows in self._cells.items() if _kind(rows[0]) == _kind(own[0])]
        equal = [its for its in alike if all(map(_equal, own, self._cells[its]))]
        named = [its for its in alike if its == key or (isinstance(key[-1], str) and its[-1] == key[-1])]
        free = [its for its in alike if its not in taken and not (self.by_index and its[0] == "variable")]
        free.sort(key=lambda its: its[0] != key[0])
        both_have_names = [its for its in free if isinstance(key[-1], str) and key[0] == its[0] == "argument"]
        free = [its for its in free if its not in both_have_names or not isinstance(its[-1], str)]
        return next(iter([*(its for its in named if its in equal), *equal, *named, *free]), None)

    def _replace(self, own: Tensor, cells: Rows, equal: list[bool]) -> bool:
        """Rows of the same example may be padded to other lengths."""
        for row, its, is_equal in zip(own, cells, equal, strict=True):
            if not is_equal:
                parts = _without_padding(row, its) if self.by_index or len(row) == len(its) else []
                if not parts:
                    return False
                place, values = min(parts, key=lambda pair: int((pair[0] != pair[1]).sum()))
                place.copy_(values)
        return True


def _by_example(tensor: Tensor, examples: int) -> Tensor | None:
    """A row for each. A loss often gets all examples' labels in one long vector."""
    fits = examples and tensor.numel() and len(tensor) % examples == 0 and not tensor.is_complex()
    return tensor.reshape(examples, -1) if fits else None


def _kind(row: Tensor) -> tuple[bool, bool]:
    return row.is_floating_point(), len(row) == 1


def _without_padding(row: Tensor, other: Tensor) -> list[tuple[Tensor, Tensor]]:
    """The ways to line two rows up in which all that the longer one has more is one value, at its end or its start."""
    length, found = min(len(row), len(other)), []
    longer = max(row, other, key=len)
    if len(longer[length:].unique()) <= 1:
        found.append((row[:length], other[:length]))
    if len(longer[:-length].unique()) == 1:
        found.append((row[-length:], other[-length:]))
    return found


def _equal(row: Tensor, other: Tensor) -> bool:
    def close(one: Tensor, its: Tensor) -> bool:
        if not one.is_floating_point():
            return torch.equal(one.long(), its.long())
        return torch.allclose(one.float(), its.float(), 0.0, SAME * float(its.nan_to_num(0, 0, 0).abs().max()), True)

    return any(close(*pair) for pair in _without_padding(row, other))


def _in_words(key: Key) -> str:
    if isinstance(key[-1], str):
        return key[-1]
    if key[0] == "argument":
        return f"input {int(key[-1]) + 1}" if key[-1] else "inputs"
    return "targets"
