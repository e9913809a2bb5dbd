"""Hold the compiled step's gradient against that of the same step uncompiled, at the same weights and seeds."""

import functools
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from sweepgrad.diagnosis.evidence import compiled as judge
from sweepgrad.diagnosis.evidence.precision import BATCHES, DRAWS, EPSILONS
from sweepgrad.diagnosis.tolerances import NUDGE
from sweepgrad.ledger import Compiled
from sweepgrad.probes.replay import Total, norms
from sweepgrad.runtime.numerics import PRECISIONS, nudge
from sweepgrad.runtime.randomness import seed_all
from sweepgrad.runtime.shards import local
from sweepgrad.runtime.snapshot import Snapshot
from sweepgrad.runtime.sums import start_sum
from sweepgrad.training import step as training_step
from sweepgrad.training.data import Feed, GlobalBatch
from sweepgrad.training.trials import StandIn, Trials

BACKOFF = 4  # The loss scale is divided by this after an overflow: two of GradScaler's steps at once.


class CompileCheck:
    """Every rank must make the same calls. Norms are taken over all ranks' gradients, so all decide alike."""

    def __init__(self, trials: Trials, feed: Feed, draws: bool, beat: Callable[[], None]) -> None:
        self.trials, self.feed, self.draws, self.beat = trials, feed, draws, beat
        self.replica, self.group, self.cell = trials.replica, trials.group, replace(trials.cell, clip="none")
        kinds = {self.cell.amp, *(PRECISIONS.get(p.dtype) for p in trials.parameters)}
        self.epsilon = max(EPSILONS.get(kind or "", NUDGE) for kind in kinds)

    def run(self, update: GlobalBatch, scale: float) -> list[Compiled]:
        """Later updates' batches are tried too, while none has cleared it: a flipped ReLU can spoil one."""
        self.snapshot, found = Snapshot(self.replica.objective.model), []
        for later in range(BATCHES):
            batch = self.feed.update(update.step + later) if later else update
            if batch.count and (entry := self._measure(update.step, batch, scale)):
                found.append(entry)
                if not judge.always_out(found):
                    break
        self.snapshot.restore()
        del self.snapshot
        return found

    def _measure(self, step: int, update: GlobalBatch, scale: float) -> Compiled | None:
        while True:
            gradient = functools.partial(self._gradient, update, scale)
            (eager, loss), (compiled, compiled_loss) = gradient(), gradient(compiled=True)
            sizes, errors = self._over_ranks(norms(eager.tensors)), self._distances(eager, compiled)
            del compiled
            if scale <= 1 or torch.tensor(errors).isfinite().all():
                break
            scale /= BACKOFF
            del eager
        if not (any(sizes) and torch.tensor(sizes).isfinite().all()):
            return None
        entry = Compiled(step, self.epsilon, self.trials.names, sizes, errors, [loss, compiled_loss])
        for draw in range(DRAWS):
            if judge.out(entry):
                floors = self._distances(eager, gradient(nudged=draw)[0])
                entry.floors = list(map(max, floors, entry.floors or floors))
        if judge.out(entry) and self.draws:
            other, other_loss = gradient(seed=1)
            entry.chance, entry.losses = self._distances(eager, other), [*entry.losses, other_loss]
        return entry

    def _gradient(
        self, update: GlobalBatch, scale: float, compiled: bool = False, nudged: int | None = None, seed: int = 0
    ) -> tuple[Total, float]:
        """This rank's part of what the optimizer would get, and the loss."""
        self.beat()
        self.snapshot.restore()
        replica, parameters = self.replica, self.trials.parameters
        if nudged is not None:
            nudge([local(p) for p in parameters], self.epsilon, nudged)
        total = Total([local(p) for p in parameters])

        def look() -> None:
            for index, parameter in enumerate(parameters):
                if parameter.grad is not None:
                    total.add(index, local(parameter.grad), 1.0)

        scaler = torch.amp.GradScaler(self.group.device.type, init_scale=scale, enabled=self.cell.amp == "fp16")
        seed_all(self.cell.seed + seed, "update", update.step, self.group.rank_info.rank)
        own, replica.compiled = replica.compiled, replica.compiled if compiled else None
        measured, _ = training_step.step(self.cell, replica, StandIn(parameters, look), scaler, update)
        replica.compiled = own
        if measured.skipped:
            total.flat.fill_(torch.inf)
        return total, measured.loss

    def _distances(self, one: Total, other: Total) -> list[float]:
        return self._over_ranks(one.distances(other.tensors).nan_to_num(torch.inf, torch.inf))

    def _over_ranks(self, own: Tensor) -> list[float]:
        return start_sum(own.square())().sqrt().tolist()
