"""Held-out loss and metrics, in fp32."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from sweepgrad.errors import TaskError
from sweepgrad.runtime import terms
from sweepgrad.runtime.batches import collate, digest, fresh
from sweepgrad.runtime.numerics import out_of_memory, without_tf32
from sweepgrad.runtime.randomness import OpWatcher, seed_all
from sweepgrad.runtime.snapshot import Snapshot
from sweepgrad.runtime.terms import UNNAMED, Counts
from sweepgrad.spec.cell import Cell
from sweepgrad.training import sources
from sweepgrad.training.preflight import Preflight
from sweepgrad.training.replica import Objective

Numbers = dict[str, float]


@dataclass
class BatchResult:
    """What was measured on one batch."""

    first: int  # the index of its first example
    examples: int
    counts: Counts
    losses: Numbers = field(default_factory=dict)
    metrics: Numbers = field(default_factory=dict)
    rows: list[Tensor] = field(default_factory=list)  # from Task.predict

    def weight(self, metric: str) -> float:
        return self.counts.get(metric, self.counts.get(UNNAMED, self.examples))


class Evaluator:
    def __init__(
        self, objective: Objective, cell: Cell, rank: int, preflight: Preflight, beat: Callable[[], None]
    ) -> None:
        self.preflight, self.needs_grad = preflight, False
        self.objective, self.task, self.cell, self.rank, self.beat = objective, objective.task, cell, rank, beat
        self._score_gathers = False
        self._scores: Numbers | None = None  # the first ones

    @functools.cached_property
    def length(self) -> int:
        """All ranks ask this at once."""
        if not sources.is_stream(self.task.eval):
            return len(self.task.eval)
        too_long = f"Task.eval has over {sources.MOST_COUNTED:,} examples, or no end. Let it stop sooner."
        length = sources.length_of(self.task.eval, self.cell.seed, self.beat, too_long)
        first = sources.held_out(self.task.eval, [[0]] if length else [], self.cell.seed)
        if len(set(self._gather((length, *(digest(collate(self.task, examples)) for examples in first))))) > 1:
            raise TaskError(
                "Task.eval gives each rank other examples. Give every rank all of them, in one order: sweepgrad shares "
                "them out."
            )
        if not length:
            raise TaskError("Task.eval is empty. Give it at least one example.")
        return length

    @functools.cached_property
    def _batches_gather(self) -> bool:
        """The loss or a metric talks to other ranks, so all must evaluate the same batches. All ask this at once."""
        if self.preflight.collectives or self.cell.world_size == 1:
            return self.preflight.collectives
        with OpWatcher() as watcher:
            batches = self._batches(list(range(self.length)))
            any(part.losses for indices in batches for part in self.measure([indices]))
        return watcher.collectives

    @property
    def collectives(self) -> bool:
        """No rank can evaluate alone. It is known once `reported` has been called."""
        return self._batches_gather or self._score_gathers

    def reported(self) -> Numbers:
        """What this cell's way of gathering gives. Every rank must call it."""
        ranks, everything = self.cell.world_size, list(range(self.length))
        repeats = -len(everything) % ranks if self.cell.metrics == "padded" else 0  # deliberate fault
        if self._batches_gather:
            return self.exact()
        if self.cell.metrics != "rank_local" and not repeats:
            # Ranks get whole batches, so even a metric that depends on its batch is the same at any world size.
            own = self._batches(everything)[self.rank :: ranks]
        else:
            own = self._batches((everything + (everything * ranks)[:repeats])[self.rank :: ranks])
        gathered = self._gather(self.measure(own))
        every = sorted((part for parts in gathered for part in parts), key=lambda part: part.first)
        return self._combine(gathered[0] if self.cell.metrics == "rank_local" else every, every)  # deliberate fault

    def exact(self) -> Numbers:
        """One process, all examples, once each."""
        parts = self.measure(self._batches(list(range(self.length))))
        return self._combine(parts, parts)

    def _gather(self, own: Any) -> list[Any]:
        gathered = [own] * self.cell.world_size
        if len(gathered) > 1:
            dist.all_gather_object(gathered, own)
        return gathered

    def _batches(self, indices: list[int]) -> list[list[int]]:
        size = self.cell.effective_batch
        return [indices[start : start + size] for start in range(0, len(indices), size)]

    @without_tf32()
    def measure(self, batches: list[list[int]], draw: int = 0, predict: bool = True) -> list[BatchResult]:
        """Another `draw` gives the collate function, the model and the metrics other random numbers."""
        modes = [(module, module.training) for module in self.objective.model.modules()]
        self.objective.model.eval()
        # A forward may change the model. That must reach neither training nor the next batch.
        snapshot = Snapshot(self.objective.model, weights=self.preflight.changes_weights)
        parts: list[BatchResult] = []
        try:
            for indices, examples in zip(
                batches, sources.held_out(self.task.eval, batches, self.cell.seed), strict=True
            ):
                parts += self._as_it_fits(indices, examples, draw, predict)
                snapshot.restore()
            return parts
        finally:
            for module, training in modes:
                module.training = training

    def _as_it_fits(self, indices: list[int], examples: list[Any], draw: int, predict: bool) -> Iterator[BatchResult]:
        self.beat()
        halves = [slice(None, len(indices) // 2), slice(len(indices) // 2, None)]
        try:
            seed_all(self.cell.seed + draw, "eval", indices[0])
            with torch.set_grad_enabled(self.needs_grad):
                part = self._part(indices, collate(self.task, examples), predict)
        except Exception as error:
            if "require grad" in str(error) and not self.needs_grad:  # The loss takes derivatives of its own.
                self.needs_grad, halves = True, [slice(None)]
            elif len(indices) == 1 or not out_of_memory(error):
                raise
        else:
            yield part
            return
        for half in halves:
            yield from self._as_it_fits(indices[half], examples[half], draw, predict)

    def _part(self, indices: list[int], batch: Any, predict: bool) -> BatchResult:
        task, model, device = self.task, self.objective.model, self.objective.device
        part = BatchResult(indices[0], len(indices), terms.counts_of(task, batch, len(indices)))
        if any(part.counts.values()):
            losses = terms.counted(self.objective(batch), part.counts)
            part.losses = {name: float(loss.detach()) for name, loss in losses.items()}
        if task.metrics and any(part.counts.values()):
            found = _numbers("metrics", task.metrics(model, fresh(batch, device)))
            part.metrics = {name: mean for name, mean in found.items() if part.weight(name)}
        if task.predict and predict:
            part.rows = _rows(task.predict(model, fresh(batch, device)))
        return part

    def _combine(self, parts: list[BatchResult], over: list[BatchResult]) -> Numbers:
        """The user's own metrics come before the loss's terms."""
        losses = mean_losses(parts, over)
        total = {"loss": _sum(list(losses.values()))} if losses else {}
        named = {f"loss/{name}": mean for name, mean in losses.items() if name != UNNAMED}
        means, scores = total | mean_metrics(parts, over), self._score(parts)
        if taken := [name for name in scores if name in means or name in named]:
            raise TaskError(f"Task.score returned {taken[0]}, which the loss or Task.metrics also give. Rename it.")
        return means | scores | named

    def _score(self, parts: list[BatchResult]) -> Numbers:
        if (score := self.task.score) is None:
            return {}
        joined = _joined([part.rows for part in parts])

        def of(rows: slice) -> Numbers:
            seed_all(self.cell.seed, "score")
            return _numbers("score", score(*(column[rows].clone() for column in joined)))

        if self._scores is None:
            with OpWatcher() as watcher:  # torchmetrics gathers whenever there is a process group.
                self._scores = of(slice(None))
            self._score_gathers = watcher.collectives and self.cell.world_size > 1
            with contextlib.suppress(Exception):  # Other rows in between show a metric object that is not reset.
                of(slice(len(joined[0]) // 3))
            if changed := differing(self._scores, of(slice(None))):
                raise TaskError(
                    f"Task.score gave another {changed[0]} for the same rows, so it remembers earlier calls. Reset its "
                    "metric objects, or build them inside it."
                )
            return self._scores
        try:
            return of(slice(None))
        except ValueError:  # scikit-learn refuses NaN, and a run that has diverged still has a result.
            if all(column.isfinite().all() for column in joined):
                raise
            return dict.fromkeys(self._scores, math.nan)


def differing(meant: Numbers, got: Numbers) -> list[str]:
    """By far more than fp32's rounding."""
    return [
        name
        for name, value in meant.items()
        if math.isfinite(value) and not math.isclose(value, got.get(name, value), rel_tol=1e-4, abs_tol=1e-6)
    ]


def mean_losses(parts: list[BatchResult], over: list[BatchResult]) -> Numbers:
    names = dict.fromkeys(name for part in over for name in part.losses)
    return {
        name: _sum([part.losses[name] * terms.for_term(part.counts, name) for part in parts if name in part.losses])
        / math.fsum(terms.for_term(part.counts, name) for part in over)
        for name in names
    }


def mean_metrics(parts: list[BatchResult], over: list[BatchResult]) -> Numbers:
    names = dict.fromkeys(name for part in over for name in part.metrics)
    return {
        name: _sum([part.metrics[name] * part.weight(name) for part in parts if name in part.metrics])
        / math.fsum(part.weight(name) for part in over if name in part.metrics)
        for name in names
    }


def _sum(numbers: list[float]) -> float:
    """fsum does not depend on the order, and so not on the world size. It refuses inf - inf."""
    return math.fsum(numbers) if all(map(math.isfinite, numbers)) else sum(numbers)


def _numbers(source: str, found: Any) -> Numbers:
    if not isinstance(found, Mapping):
        raise TaskError(f"Task.{source} returned {type(found).__name__}. Return {{name: number}}.")
    try:
        return {str(name): float(value) for name, value in found.items()}
    except (TypeError, ValueError, RuntimeError) as error:
        raise TaskError(f"Task.{source} must give one number for each name: {error}") from None


def _rows(found: Any) -> list[Tensor]:
    every = list(found) if isinstance(found, tuple | list) else [found]
    for one in every:
        if not isinstance(one, Tensor) or one.dim() == 0:
            what = "a single number" if isinstance(one, Tensor) else type(one).__name__
            raise TaskError(f"Task.predict returned {what}. Return a tuple of tensors with a row for each example.")
    return [one.detach().to("cpu", copy=True) for one in every]


def _joined(batches: list[list[Tensor]]) -> list[Tensor]:
    shapes = list(dict.fromkeys(str([list(one.shape[1:]) for one in rows]) for rows in batches))
    if len(shapes) > 1:
        raise TaskError(
            f"Task.predict gave rows of the shapes {shapes[0]} for one batch and {shapes[1]} for another, which cannot "
            "be joined. Pad them to one length, or return a row for each token that counts."
        )
    return [torch.cat(column) for column in zip(*batches, strict=True)]
