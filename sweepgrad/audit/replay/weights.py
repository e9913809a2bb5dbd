"""Give every replay the exact one's weights and buffers."""

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from sweepgrad.audit.observers import shards
from sweepgrad.audit.observers.optimizers import Optimizers
from sweepgrad.audit.replay.tape import Tape
from sweepgrad.ledger import Replay, Role
from sweepgrad.measure.trace import plain_name
from sweepgrad.measure.weights import Weight
from sweepgrad.runtime.modes import without_our_modes
from sweepgrad.runtime.numerics import nudge


class Weights:
    def __init__(self, order: Replay, tape: Tape, optimizers: Optimizers, rank: int) -> None:
        self.order, self.tape, self.optimizers, self.rank = order, tape, optimizers, rank
        self.records = order.role == Role.EXACT
        self._before: dict[Weight, Tensor] = {}  # the step of an optimizer that is not followed
        self._held_back: dict[Weight, Tensor] = {}  # what such steps gave

    def _stepped(self) -> dict[Any, Weight]:
        return {place: weight for place, weight in enumerate(self.optimizers.held()) if weight.built}

    def by_the_cells_places(self, weights: Sequence[Weight]) -> dict[int, Weight]:
        """One optimizer's."""
        return dict(enumerate(weights))

    @without_our_modes()
    def save(self, step: int) -> None:
        if self.records and step in self.order.compared:
            self._save(f"weights-{step}", self._stepped())

    @without_our_modes()
    def load(self, step: int) -> None:
        if not self.records:
            self._load(f"weights-{step}", self._stepped(), self.order.nudge)
        self.optimizers.copy_masters_to_the_model()

    @without_our_modes()
    def hand_on_the_rest(self, module: nn.Module, number: int, step: int) -> None:
        """Buffers, and frozen shards: a rank may draw its own first values for those."""
        buffers = {plain_name(key): Weight(buffer) for key, buffer in module.named_buffers()}
        rest = {name: weight for name, weight in buffers.items() if weight.built}
        if step == self.order.compared[0]:
            names = {id(p): plain_name(name) for name, p in module.named_parameters()}
            frozen = self.optimizers.held(p for p in module.parameters() if not p.requires_grad)
            rest |= {w.name(names) or "": w for w in frozen if w.built and (w.shared_with or not self.records)}
        if not self.records:
            self._load(f"module-{step}-{number}", rest)
        elif step in self.order.compared:
            self._save(f"module-{step}-{number}", rest)
        self.optimizers.copy_masters_to_the_model()

    def _save(self, name: str, weights: Mapping[Any, Weight]) -> None:
        """Each rank saves its own shards, and rank 0 all that is whole."""
        own = {key: weight for key, weight in weights.items() if weight.shared_with or self.rank == 0}
        if parts := {key: w.placed(w.values()) for key, w in own.items()}:
            self.tape.save(f"{name}-{self.rank}", parts)

    def _load(self, name: str, weights: Mapping[Any, Weight], epsilon: float = 0.0) -> None:
        whole = shards.put_together(filter(None, (self.tape.load(f"{name}-{r}") for r in range(self.tape.ranks))))
        if epsilon:
            nudge([tensor for tensor in whole.values() if tensor.layout == torch.strided], epsilon, self.order.draw)
        for key, weight in weights.items():
            if key in whole and whole[key].shape == weight.shape:
                with contextlib.suppress(RuntimeError):  # An expanded view cannot be written to.
                    weight.load(whole[key])

    def hold_back(self, weights: Iterable[Weight]) -> None:
        """Another optimizer's step takes effect with the followed one's next, so that an update sees one model."""
        self._before = self._before or {weight: weight.stored().clone() for weight in weights if weight.built}

    def after_step(self, followed: bool) -> None:
        if followed:
            _put_back(self._held_back)
            return
        if self.records:  # The others get these from the tape.
            self._held_back |= {weight: weight.stored().clone() for weight in self._before}
        _put_back(self._before)


def _put_back(saved: dict[Weight, Tensor]) -> None:
    while saved:
        weight, values = saved.popitem()
        weight.stored().data.copy_(values)
