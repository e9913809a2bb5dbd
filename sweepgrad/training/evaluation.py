"""Held-out loss and metrics, in fp32."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist

from sweepgrad.errors import TaskError
from sweepgrad.runtime.batches import collate, fresh
from sweepgrad.runtime.numerics import out_of_memory, without_tf32
from sweepgrad.runtime.randomness import Listener, seed_all
from sweepgrad.runtime.snapshot import Snapshot
from sweepgrad.spec.cell import Cell
from sweepgrad.training.data import count_of, fetch
from sweepgrad.training.preflight import Preflight
from sweepgrad.training.replica import Objective

Sums = list[tuple[float, dict[str, float]]]  # for each batch: its count, and each metric's mean


class Evaluator:
    def __init__(
        self, objective: Objective, cell: Cell, rank: int, preflight: Preflight, beat: Callable[[], None]
    ) -> None:
        self.preflight, self.needs_grad = preflight, False
        self.objective, self.task, self.cell, self.rank, self.beat = objective, objective.task, cell, rank, beat

    @functools.cached_property
    def collectives(self) -> bool:
        """The loss or a metric talks to other ranks, so all must evaluate the same batches. All ask this at once."""
        if self.preflight.collectives or self.cell.world_size == 1:
            return self.preflight.collectives
        with Listener() as listener:
            any(self._sums([indices]) for indices in self._batches(list(range(len(self.task.eval)))))
        return listener.collectives

    def reported(self) -> dict[str, float]:
        """What this cell's way of gathering gives. Every rank must call it."""
        ranks, everything = self.cell.world_size, list(range(len(self.task.eval)))
        repeats = -len(everything) % ranks if self.cell.metrics == "padded" else 0  # deliberate fault
        if self.collectives:
            return self.exact()
        if self.cell.metrics != "rank_local" and not repeats:
            # Ranks get whole batches, so even a metric that depends on its batch is the same at any world size.
            own = self._batches(everything)[self.rank :: ranks]
        else:
            own = self._batches((everything + (everything * ranks)[:repeats])[self.rank :: ranks])
        gathered: list[Any] = [self._sums(own)] * ranks
        if ranks > 1:
            dist.all_gather_object(gathered, gathered[0])
        every = [batch for sums in gathered for batch in sums]
        return _means(gathered[0] if self.cell.metrics == "rank_local" else every, over=every)  # deliberate fault

    def exact(self) -> dict[str, float]:
        """One process, all examples, once each."""
        sums = self._sums(self._batches(list(range(len(self.task.eval)))))
        return _means(sums, over=sums)

    def _batches(self, indices: list[int]) -> list[list[int]]:
        size = self.cell.effective_batch
        return [indices[start : start + size] for start in range(0, len(indices), size)]

    @without_tf32()
    def _sums(self, batches: list[list[int]]) -> Sums:
        modes = [(module, module.training) for module in self.objective.model.modules()]
        self.objective.model.eval()
        # A forward may change the model. That must reach neither training nor the next batch.
        snapshot, sums = Snapshot(self.objective.model, weights=self.preflight.changes_weights), []
        try:
            for indices in batches:
                sums += self._measure(indices)
                snapshot.restore()
            return sums
        finally:
            for module, training in modes:
                module.training = training

    def _measure(self, indices: list[int]) -> Sums:
        self.beat()
        try:
            examples = fetch(self.task.eval, indices, self.cell.seed, "eval")
            seed_all(self.cell.seed, "eval", indices[0])
            batch = collate(self.task, examples)
            count = count_of(self.task, batch, len(indices))
            with torch.set_grad_enabled(self.needs_grad):
                return (
                    [(count, {"loss": float(self.objective(batch).detach())} | self._metrics(batch))] if count else []
                )
        except Exception as error:
            if "require grad" in str(error) and not self.needs_grad:  # The loss takes derivatives of its own.
                self.needs_grad = True
                return self._measure(indices)
            if len(indices) == 1 or not out_of_memory(error):
                raise
        return self._measure(indices[: len(indices) // 2]) + self._measure(indices[len(indices) // 2 :])

    def _metrics(self, batch: Any) -> dict[str, float]:
        if self.task.metrics is None:
            return {}
        found = self.task.metrics(self.objective.model, fresh(batch, self.objective.device))
        if not isinstance(found, Mapping):
            raise TaskError(f"Task.metrics returned {type(found).__name__}. Return {{name: mean}}.")
        try:
            return {str(name): float(value) for name, value in found.items()}
        except (TypeError, ValueError, RuntimeError) as error:
            raise TaskError(f"Task.metrics must give one number for each name, its mean: {error}") from None


def _means(sums: Sums, over: Sums) -> dict[str, float]:
    terms, counts = defaultdict(list), defaultdict(list)
    for count, means in sums:
        for name, mean in means.items():
            terms[name].append(mean * count)
    for count, means in over:
        for name in means:
            counts[name].append(count)
    # fsum does not depend on the order, and so not on the world size. It refuses inf - inf.
    totals = {name: (math.fsum if all(map(math.isfinite, terms[name])) else sum)(terms[name]) for name in counts}
    return {name: total / math.fsum(counts[name]) for name, total in totals.items()}
