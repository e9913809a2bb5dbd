"""Make the replays of two commands read as if they were one script's, so that the usual comparison applies."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from typing import Any

import numpy as np

from sweepgrad.ledger import Backward, Clip, Held, Ledger, Model, Parameters, Printed, Replay, Role, Row
from sweepgrad.ledger.against import Inventory, Listed

Pairs = list[tuple[Listed, Listed]]  # the cell's tensor and the other's


def pairs_of(exact: Ledger | None, fed: Ledger | None) -> Pairs | None:
    """In the cell's order. None unless both have listed their tensors."""
    own, other = (run.first(Inventory) if run else None for run in (exact, fed))
    if own is None or other is None:
        return None
    return [(own.tensors[pair.own], other.tensors[pair.other]) for pair in sorted(other.pairs, key=lambda p: p.own)]


def replays(every: Mapping[str, Ledger]) -> dict[str, Ledger]:
    """Their sketches then hold the parameters that both commands step, in the cell's order."""
    found = dict(every)
    for name, ledger in every.items():
        _, dot, optimizer = name.partition(".")
        pairs = pairs_of(*(every.get(f"{role}{dot}{optimizer}") for role in (Role.EXACT, Role.TWIN)))
        order = ledger.first(Replay)
        if pairs is not None and order and order.role not in (Role.LOW, Role.NUDGED) and ledger.first(Parameters):
            found[name] = _Aligning(ledger, pairs, side=int(order.alone)).ledger()
    return found


def main_run(ledger: Ledger, pairs: Pairs, side: int) -> Ledger:
    """Only its list of trained parameters, by which the optimizers' groups are paired. `side` is 0 for the cell."""

    def aligned(model: Model) -> Model:
        places = {name: place for place, name in enumerate(model.names)}
        both = [pair for pair in pairs if pair[0].kind == pair[1].kind == "trained"]
        kept = [(pair[0].name, places.get(pair[side].name)) for pair in both]
        return replace(
            model,
            names=[name for name, _ in kept],
            shapes=[pair[0].shape for pair in both],
            groups=[[-1, 0] if place is None else model.groups[place] for _, place in kept],
        )

    return Ledger((aligned(e) if isinstance(e, Model) else e for e in entries) for entries in ledger.ranks)


class _Aligning:
    def __init__(self, run: Ledger, pairs: Pairs, side: int) -> None:
        self.run = run
        common = [pair for pair in pairs if pair[0].kind == pair[1].kind and None not in (t.followed for t in pair)]
        self.places = [pair[side].followed or 0 for pair in common]
        self.names = [pair[0].name for pair in common]
        self.cells_names = {pair[side].name: pair[0].name for pair in pairs}
        self.in_one_order = all(pair[0].followed == pair[1].followed for pair in pairs)
        self.width = run.of(Parameters)[0].width

    def ledger(self) -> Ledger:
        ranks = []
        for entries in self.run.ranks:
            epochs: dict[int, int] = {}
            ranks.append([self._entry(entry, epochs) for entry in entries if self.places or not isinstance(entry, Row)])
        return Ledger(ranks)

    def _entry(self, entry: Any, epochs: dict[int, int]) -> Any:
        if isinstance(entry, Row):
            return replace(self._sketches(entry), events=[self._event(event, epochs) for event in entry.events])
        if isinstance(entry, Parameters):
            return replace(entry, names=self.names, sizes=[entry.sizes[place] for place in self.places])
        if isinstance(entry, Held):
            return self._held(entry)
        if isinstance(entry, Printed) and not self.in_one_order:
            return replace(entry, weights=None)
        return entry

    def _event(self, event: Any, epochs: dict[int, int]) -> Any:
        """Epochs are counted anew, since one script may have made more passes over other loaders."""
        if isinstance(event, Backward):
            pieces = [
                piece if piece.epoch is None else replace(piece, epoch=epochs.setdefault(piece.epoch, len(epochs)))
                for piece in event.pieces
            ]
            event = replace(event, pieces=pieces)
        return self._sketches(event) if isinstance(event, Backward | Clip) else event

    def _sketches(self, entry: Any) -> Any:
        found = {one.name: value for one in fields(entry) if isinstance(value := getattr(entry, one.name), np.ndarray)}
        return replace(entry, **{name: self._gathered(sketch) for name, sketch in found.items()})

    def _gathered(self, sketch: Any) -> Any:
        if len(sketch) % self.width or len(sketch) <= self.width * max(self.places):  # Nothing was sketched.
            return np.zeros(self.width * len(self.places))
        return sketch.reshape(-1, self.width)[self.places].reshape(-1)

    def _held(self, held: Held) -> Held:
        """A buffer gets the cell's name for it, and a copy of a weight that of the weight."""
        names = [self._name_of_held(name, buffer) for name, buffer in zip(held.names, held.buffers, strict=True)]
        counts = Counter(names)
        kept = [place for place, name in enumerate(names) if counts[name] == 1]
        return replace(held, **{key: _at(values, kept) for key, values in _columns(held, names).items()})

    def _name_of_held(self, name: str, is_a_buffer: bool) -> str:
        parts = name.split(".")
        endings = (".".join(parts[start:]) for start in range(1, len(parts)))
        cells = next((self.cells_names[ending] for ending in endings if ending in self.cells_names), None)
        if cells is None and parts[-1].isdigit() and self.in_one_order:  # in a plain list
            cells = self.names[int(parts[-1])] if int(parts[-1]) < len(self.names) else None
        return name if cells is None else cells if is_a_buffer else f"the copy of {cells}"


def _columns(held: Held, names: list[str]) -> dict[str, Sequence[Any]]:
    return {"names": names, "buffers": held.buffers, "sketches": held.sketches}


def _at(values: Sequence[Any], places: list[int]) -> Any:
    return [values[place] for place in places]
