"""Give the other command the cell's weights and buffers, tensor by matched tensor."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from sweepgrad.audit.against.inventory import Holdings
from sweepgrad.audit.observers import shards
from sweepgrad.audit.observers.optimizers import Optimizers
from sweepgrad.audit.replay.state import HeldTensors
from sweepgrad.audit.replay.tape import Tape
from sweepgrad.audit.replay.weights import Weights
from sweepgrad.diagnosis.against import matching
from sweepgrad.ledger import Replay
from sweepgrad.ledger.against import Listed, Pair
from sweepgrad.measure.weights import Weight
from sweepgrad.runtime.modes import without_our_modes

INVENTORY = "inventory"  # on the tape


class ListedWeights(Weights):
    """The cell's side. Beside what any exact replay saves, it saves all first values, and buffers by their places."""

    def __init__(self, order: Replay, tape: Tape, optimizers: Optimizers, rank: int, holdings: Holdings) -> None:
        super().__init__(order, tape, optimizers, rank)
        self.holdings, self._parts = holdings, 0

    @without_our_modes()
    def save_first_values(self, places: range) -> None:
        if places:
            self._save(f"first-{self._parts}", {place: self.holdings.weights[place] for place in places})
            self._parts += 1

    @without_our_modes()
    def save(self, step: int) -> None:
        super().save(step)
        if step in self.order.compared:
            every = enumerate(zip(self.holdings.weights, self.holdings.listed, strict=True))
            self._save(f"buffers-{step}", {place: weight for place, (weight, one) in every if one.kind == "buffer"})

    def save_the_inventory(self) -> None:
        if self.rank == 0:
            self.tape.save(INVENTORY, (self.holdings.listed, self._parts))


class MatchedWeights(Weights):
    """The other command's side."""

    def __init__(self, order: Replay, tape: Tape, optimizers: Optimizers, rank: int, holdings: Holdings) -> None:
        super().__init__(order, tape, optimizers, rank)
        self.holdings = holdings
        self.cells: list[Listed]
        self.cells, parts = tape.load(INVENTORY)
        files = (tape.load(f"first-{part}-{rank}") for part in range(parts) for rank in range(tape.ranks))
        self._first_values = shards.put_together(filter(None, files))  # of those that have no match yet
        self.pairs: list[Pair] = []
        self._handed: list[tuple[Listed, int, Weight]] = []  # with the cell's place

    @without_our_modes()
    def match(self, places: range) -> None:
        """Finds the cell's tensors for these new ones, and takes on their first values."""
        if not places:
            return
        cells: matching.Tensors = {place: self.cells[place] for place in sorted(self._first_values)}
        local: matching.Tensors = {place: self.holdings.listed[place] for place in places}
        if self.order.used is not None:
            cells = matching.in_order_of_use(cells, [one.used for one in self.cells])
            local = matching.in_order_of_use(local, self.order.used)
        copies = _copies(self.optimizers.weights()) if places.start == 0 else {}
        for in_the_cell, place in matching.match(cells, local):
            weight, values = self.holdings.weights[place], self._first_values.pop(in_the_cell)
            self.pairs.append(Pair(in_the_cell, place, _distance(weight, values)))
            # A buffer that is worked out, as rotary angles are, is a part of the script's code, and stays its own.
            is_state = self.pairs[-1].distance == 0 or (local[place].drawn and cells[in_the_cell].drawn)
            if local[place].kind != "buffer" or is_state:
                self._handed.append((cells[in_the_cell], in_the_cell, weight))
                for receiver in (weight, *copies.get(weight, ())):
                    with contextlib.suppress(RuntimeError):  # An expanded view cannot be written to.
                        receiver.load(values)
        self.optimizers.copy_masters_to_the_model()

    def _stepped(self) -> dict[Any, Weight]:
        return {listed.held: weight for listed, _, weight in self._handed if listed.held is not None}

    def by_the_cells_places(self, weights: Sequence[Weight]) -> dict[int, Weight]:
        stepped = set(weights)
        return {one.followed: w for one, _, w in self._handed if one.followed is not None and w in stepped}

    @without_our_modes()
    def hand_on_the_rest(self, module: nn.Module, number: int, step: int) -> None:
        if number == 1 < step:
            self._load(f"buffers-{step}", {place: w for one, place, w in self._handed if one.kind == "buffer"})

    def forget_first_values(self) -> None:
        self._first_values = {}


def _distance(weight: Weight, whole: Tensor) -> float:
    local = weight.values().reshape(-1).cpu()
    cells = whole.reshape(-1)[weight.start :][: len(local)]
    if torch.equal(local, cells.to(local)):
        return 0.0
    local, cells = (values.float().nan_to_num(0.0, 0.0, 0.0) for values in (local, cells))
    return float((local - cells).norm() / max(local.norm(), cells.norm(), torch.finfo().tiny))


def _copies(weights: list[Weight]) -> dict[Weight, list[Weight]]:
    """What was copied from each weight, as an average of the model is. It must start from the cell's values too."""
    built = [weight for weight in weights if weight.built and not weight.shared_with]
    found: dict[Weight, list[Weight]] = {}
    for tensors in HeldTensors(built).of_each_holder() if built else ():
        left = list(built)
        for tensor in tensors:
            same = (w for w in left if w.shape == tensor.shape and torch.equal(w.values(), tensor.to(w.values())))
            if tensor.grad_fn is None and (weight := next(same, None)):
                left.remove(weight)
                found.setdefault(weight, []).append(Weight(tensor))
    return found
