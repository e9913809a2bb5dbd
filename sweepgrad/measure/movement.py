"""Do weights that are stored in half precision move at all? A step below half of their spacing is rounded away."""

from collections.abc import Sequence

import torch
from torch import Tensor

from sweepgrad.ledger import Movement
from sweepgrad.measure.weights import Weight
from sweepgrad.runtime.numerics import PRECISIONS
from sweepgrad.runtime.randomness import HALF

SAMPLED = 1024  # elements of each parameter


def _sample(tensor: Tensor) -> Tensor:
    return tensor.detach().reshape(-1)[:: tensor.numel() // SAMPLED | 1].clone()


class Mover:
    """Call `before_step` before each step of the optimizer."""

    def __init__(self, weights: Sequence[Weight]) -> None:
        trained = (weight for weight in weights if weight.parameter.requires_grad)
        self.halves = [weight for weight in trained if weight.values().dtype in HALF and weight.values().numel()]
        self.pushed = [torch.zeros_like(_sample(weight.values()), dtype=torch.bool) for weight in self.halves]
        self.moved = [mask.clone() for mask in self.pushed]
        self.updates, self.plain = 0, True
        self._before: list[tuple[Tensor, Tensor | bool]] = []  # each sample, and which of it had a gradient

    def before_step(self, optimizer: torch.optim.Optimizer) -> None:
        if not self.halves:
            return
        self._settle()
        self.plain &= type(optimizer).__module__.startswith("torch.optim")
        driven = {id(p) for group in optimizer.param_groups if group.get("lr") for p in group["params"]}
        for weight in self.halves:
            gradient = weight.gradient() if id(weight.parameter) in driven else None
            pushed = gradient is not None and not gradient.is_sparse and _sample(gradient) != 0
            self._before.append((_sample(weight.values()), pushed))

    def _settle(self) -> None:
        for index, (before, pushed) in enumerate(self._before):
            self.pushed[index] |= pushed
            self.moved[index] |= _sample(self.halves[index].values()) != before
        self.updates += any(pushed is not False for _, pushed in self._before)
        self._before = []

    def result(self, names: dict[int, str]) -> Movement:
        """`names` are by each parameter's id."""
        self._settle()
        each = [weight.size / len(mask) for weight, mask in zip(self.halves, self.pushed, strict=True)]
        pushed = [float(mask.sum()) * weight for mask, weight in zip(self.pushed, each, strict=True)]
        stuck = [float((a & ~b).sum()) * weight for a, b, weight in zip(self.pushed, self.moved, each, strict=True)]
        worst = sorted((i for i, count in enumerate(stuck) if count), key=lambda i: -stuck[i] / pushed[i])
        return Movement(
            PRECISIONS[self.halves[0].values().dtype] if self.halves else None,
            self.updates,
            sum(stuck) / (sum(pushed) or 1),
            [self.halves[i].name(names) or f"parameter {i}" for i in worst[:3]],
            self.plain,
        )
