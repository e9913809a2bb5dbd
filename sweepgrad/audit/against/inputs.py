"""Hold what reaches the other command's model and loss against what reached the cell's, example by example."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sweepgrad.audit.observers.parameters import moments
from sweepgrad.audit.replay.inputs import NOT_KEPT, SOURCE, Inputs
from sweepgrad.audit.replay.tape import Key, MicroBatch
from sweepgrad.ledger.against import Field
from sweepgrad.measure.sketch import EACH, sketch_of
from sweepgrad.runtime.modes import without_our_modes

SAME = 1e-5  # relative. Two ways to normalise a picture round differently.
MIXED = np.sqrt(np.arange(2.0, EACH + 2))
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
        self._written: set[Key] = set()  # the cell's, in this micro-batch
        self._beyond: dict[Key, Counter[float]] = defaultdict(Counter)  # what the longer of two rows had more

    def expect(self, step: int, micro_batches: Sequence[tuple[MicroBatch, int]], rows: range | None) -> None:
        """The next micro-batch stands for these `rows` of the cell's, which come with their sizes."""
        self._step, self._cells, self._written, self.fed = step, {}, set(), False
        if not (rows and micro_batches):
            return
        for key in (key for key in micro_batches[0][0] if key[0] != SOURCE and key[-1] != NOT_KEPT):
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
        local = _by_example(tensor.detach(), len(next(iter(self._cells.values()), ())))
        if local is None or key[0] == SOURCE:
            return
        local = local.to("cpu", copy=True)
        counterpart = self._counterparts.get(key) or self._counterpart(key, local)
        if counterpart not in self._cells:
            return
        self._counterparts[key], cells = counterpart, self._cells[counterpart]
        ways = self._lined_up(counterpart, local, cells)
        equal = [any(_close(*way) for way in some) for some in ways]
        figures = [list(map(_figures, rows)) for rows in (cells, local)]
        lengths_fit = self.by_index or all(len(row) == len(its) for row, its in zip(local, cells, strict=True))
        replaced = all(equal) or (self.replaces and lengths_fit and all(ways))
        if replaced and not all(equal):
            for some in ways:
                place, values = min(some, key=lambda way: int((way[0] != way[1]).sum()))
                place.copy_(values)
            tensor.data = local.reshape(tensor.shape).to(tensor.device)
        used: Key | None = counterpart
        if key[0] == "variable":  # Its own values are gone by the time that they reach the model or the loss.
            used = None if all(equal) else self._what_it_becomes(counterpart)
        else:
            self.fed = replaced and (self.fed or key == self.first)
        if used and not (used in self._written and all(equal)):
            self._written.add(used)
            self.write(Field(self._step, _in_words(used), equal, figures[0], figures[1], replaced, key == counterpart))

    def _what_it_becomes(self, variable: Key) -> Key | None:
        """The cell's next argument or operand with these values."""
        used = (its for its in self._cells if its[0] != "variable" and its not in self._written)
        return next((its for its in used if all(map(torch.equal, self._cells[its], self._cells[variable]))), None)

    def _lined_up(self, key: Key, local: Tensor, cells: Rows) -> list[list[tuple[Tensor, Tensor]]]:
        """For each example, the ways to line its two rows up. Padding is what the longer row most often has more."""
        every = [_without_a_run(row, its) for row, its in zip(local, cells, strict=True)]
        self._beyond[key].update(value for ways in every for _, _, value in ways[:1] if value is not None)
        padding = [value for value, _ in self._beyond[key].most_common(1)]
        return [[(one, its) for one, its, value in ways if value is None or value in padding] for ways in every]

    def _counterpart(self, key: Key, local: Tensor) -> Key | None:
        """The cell's tensor with the same values, or else the same name, or else the first of its kind that is free."""
        # Without indices, a variable and an operand are often one tensor.
        any_kind_takes = self.by_index and key[0] == "operand"
        taken = [its for one, its in self._counterparts.items() if any_kind_takes or one[0] == key[0]]
        alike = [its for its, rows in self._cells.items() if _kind(rows[0]) == _kind(local[0])]
        equal = [its for its in alike if all(map(_equal, local, self._cells[its]))]
        named = [its for its in alike if its == key or (isinstance(key[-1], str) and its[-1] == key[-1])]
        free = [its for its in alike if its not in taken and not (self.by_index and its[0] == "variable")]
        if key[0] == "variable":  # It may be anything, such as the indices by which the examples are picked.
            free = []
        free.sort(key=lambda its: its[0] != key[0])
        both_have_names = [its for its in free if isinstance(key[-1], str) and key[0] == its[0] == "argument"]
        free = [its for its in free if its not in both_have_names or not isinstance(its[-1], str)]
        return next(iter([*(its for its in named if its in equal), *equal, *named, *free]), None)


def _by_example(tensor: Tensor, examples: int) -> Tensor | None:
    """A row for each. A loss often gets all examples' labels in one long vector."""
    fits = examples and tensor.numel() and len(tensor) % examples == 0 and not tensor.is_complex()
    return tensor.reshape(examples, -1) if fits else None


def _kind(row: Tensor) -> tuple[bool, bool]:
    return row.is_floating_point(), len(row) == 1


def _without_a_run(row: Tensor, other: Tensor) -> list[tuple[Tensor, Tensor, float | None]]:
    """Both at one length, wherever all that the longer has more, at its end or its start, is one value; and that."""
    length, longer = min(len(row), len(other)), max(row, other, key=len)
    if len(row) == len(other):
        return [(row, other, None)]
    ways = ((slice(length), longer[length:]), (slice(-length, None), longer[:-length]))
    return [(row[part], other[part], float(rest[0])) for part, rest in ways if bool((rest == rest[0]).all())]


def _close(one: Tensor, its: Tensor) -> bool:
    if not one.is_floating_point():
        return torch.equal(one.long(), its.long())
    return torch.allclose(one.float(), its.float(), 0.0, SAME * float(its.nan_to_num(0, 0, 0).abs().max()), True)


def _equal(row: Tensor, other: Tensor) -> bool:
    return any(_close(one, its) for one, its, _ in _without_a_run(row, other))


def _figures(row: Tensor) -> list[float]:
    """Its moments, and a sum that depends on the order of its values."""
    return [*moments(row), float(sketch_of(row) @ MIXED)]


def _in_words(key: Key) -> str:
    if isinstance(key[-1], str):
        return key[-1]
    if key[0] == "argument":
        return f"input {int(key[-1]) + 1}" if key[-1] else "inputs"
    return "targets"
