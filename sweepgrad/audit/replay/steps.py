"""Give the twin's optimizer the cell's gradient and learning rate, so that the weights must move alike in both."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sweepgrad.audit.observers import shards
from sweepgrad.audit.replay.tape import Tape
from sweepgrad.diagnosis.tolerances import is_a_sum_over
from sweepgrad.ledger import Replay, Row, Sketch
from sweepgrad.measure.weights import Part, Weight
from sweepgrad.runtime.modes import without_our_modes


@dataclass
class StepInputs:
    """What one rank's optimizer got."""

    gradients: dict[int, Part]  # by each parameter's place
    sharded: set[int]  # those places
    lr: dict[int, float]  # by the same places
    calls: int  # An optimizer may hand its step on to another. This is what the innermost got.


class StepHandover:
    def __init__(self, order: Replay, tape: Tape, rank: int) -> None:
        self.order, self.tape, self.rank = order, tape, rank
        self._calls = 0  # within the step in progress
        self._own_gradient: Sketch | None = None  # once it has been replaced
        self._own_rates: list[tuple[dict[str, Any], Any]] = []  # parameter groups, and their learning rates

    @without_our_modes()
    def hand_over(self, row: Row, optimizer: torch.optim.Optimizer, weights: Mapping[int, Weight]) -> None:
        """The cell's layout saves, and the twin loads. A fused optimizer gets its gradient with the loss scale.

        `weights` go by their places in the cell's optimizer.
        """
        self._calls += 1
        name = f"step-{row.step}-{'again' if self.order.again else 'first'}"
        scale = getattr(optimizer, "grad_scale", None)
        if self.order.alone:
            self._load(name, row, optimizer, weights, 1.0 if scale is None else float(scale))
        else:
            self._save(name, optimizer, weights, 1.0 if scale is None else float(scale))

    def _save(self, name: str, optimizer: torch.optim.Optimizer, weights: Mapping[int, Weight], scale: float) -> None:
        rates = {place: float(group["lr"]) for group, places in _groups(optimizer, weights) for place in places}
        step = StepInputs({}, {place for place, weight in weights.items() if weight.shared_with}, rates, self._calls)
        for place, weight in weights.items():
            gradient = weight.gradient()
            is_news = self.rank == 0 or weight.shared_with or self.order.ranks_differ
            if is_news and gradient is not None and gradient.layout == torch.strided:
                step.gradients[place] = weight.placed(gradient.detach() if scale == 1 else gradient / scale)
        self.tape.save(f"{name}-{self.rank}", step)

    def _load(
        self, name: str, row: Row, optimizer: torch.optim.Optimizer, weights: Mapping[int, Weight], scale: float
    ) -> None:
        if self._own_gradient is not None:  # What an inner optimizer gets now is no longer this run's own.
            row.gradient = self._own_gradient
            return
        ranks: list[StepInputs] = [self.tape.load(f"{name}-{rank}") for rank in range(self.tape.ranks)]
        if not all(ranks):
            return
        for group, places in _groups(optimizer, weights):
            rates = {ranks[0].lr[place] for place in places if place in ranks[0].lr}
            if len(rates) == 1:  # Or else the cell groups them otherwise, and the move shows what comes of that.
                self._set_rate(group, rates.pop())
        if self._calls < ranks[0].calls and not _is_torchs_own(optimizer):
            return
        whole = self._mean(ranks)
        if self.order.against:  # The check of the parameters tells of those that have no match.
            whole = {place: gradient for place, gradient in whole.items() if place in weights}
        if self.order.keeps_its_gradient or any(
            place not in weights or weights[place].shape != whole[place].shape for place in whole
        ):
            return
        if self.order.ranks_differ and is_a_sum_over(len(ranks), _factor(whole, weights, scale)):
            scale *= len(ranks)
        for place, gradient in whole.items():
            weights[place].load_gradient(gradient if scale == 1 else gradient * scale)
        self._own_gradient, row.given_the_gradient = row.gradient, True

    def _mean(self, ranks: list[StepInputs]) -> dict[int, Tensor]:
        whole = shards.put_together(step.gradients for step in ranks)
        if self.order.ranks_differ:
            for place in whole.keys() - ranks[0].sharded:
                parts = [step.gradients[place][2] for step in ranks if place in step.gradients]
                whole[place] = torch.stack(parts).sum(0) / len(ranks)
        return whole

    def rest(self, optimizer: torch.optim.Optimizer) -> None:
        """Keeps the weights still for one step, in which the twin is not given the cell's gradient."""
        for group, _ in _groups(optimizer, {}):
            self._set_rate(group, 0.0)

    def _set_rate(self, group: dict[str, Any], rate: float) -> None:
        """Until the step is over: many schedulers work out the next rate from the last."""
        if float(group["lr"]) != rate:
            self._own_rates.append((group, group["lr"]))
            group["lr"] = group["lr"] * 0 + rate  # It may be a tensor.

    def after_step(self) -> None:
        for group, rate in reversed(self._own_rates):
            group["lr"] = rate
        self._calls, self._own_gradient, self._own_rates = 0, None, []


def _groups(
    optimizer: torch.optim.Optimizer, weights: Mapping[int, Weight]
) -> Iterator[tuple[dict[str, Any], list[int]]]:
    """Each that has a learning rate, with the places of its weights."""
    places = defaultdict(list)
    for place, weight in weights.items():
        places[id(weight.parameter)].append(place)
    for group in optimizer.param_groups:
        if group.get("lr") is not None:
            yield group, [place for parameter in group["params"] for place in places[id(parameter)]]


def _is_torchs_own(optimizer: torch.optim.Optimizer) -> bool:
    """Those hand their step on to no other."""
    return type(optimizer).__module__.startswith("torch.optim")


def _factor(whole: dict[int, Tensor], weights: Mapping[int, Weight], scale: float) -> float:
    """The size of the cell's gradient, over that of this run's."""
    own = [gradient for place in whole if (gradient := weights[place].gradient()) is not None]
    norm = float(torch.nn.utils.get_total_norm(own)) / scale
    return float(torch.nn.utils.get_total_norm(list(whole.values()))) / norm if norm else 1.0
