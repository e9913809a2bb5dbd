"""Trials: a cell's own step, run so that nothing moves, with its gradient held against the replay's."""

import functools
import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from sweepgrad.ledger import Fact, Gap, Probe, Row, Seen, Term, shards
from sweepgrad.measure.recorder import Recorder
from sweepgrad.measure.sketch import Sketcher
from sweepgrad.measure.track import Track
from sweepgrad.probes.replay import Expected
from sweepgrad.runtime.shards import gathered
from sweepgrad.spec.cell import Cell
from sweepgrad.training import step as training_step
from sweepgrad.training.data import GlobalBatch
from sweepgrad.training.replica import Replica

TIGHT = 0.01  # times the gradient's norm: a max_norm so low that the clip fires, wherever it is placed


class StandIn(torch.optim.Optimizer):
    """Takes the optimizer's place in a trial: it looks at the gradient and moves nothing."""

    def __init__(self, parameters: list[Tensor], look: Callable[[], None]) -> None:
        super().__init__(parameters, {})
        self.look = look

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        self.look()


class Trials:
    """They run uncompiled. compile_check.py holds the compiled step against the same."""

    def __init__(self, cell: Cell, replica: Replica, optimizer: torch.optim.Optimizer) -> None:
        self.cell, self.replica, self.group = cell, replica, replica.group
        stepped = {p for group in optimizer.param_groups for p in group["params"]}
        named = {name: p for name, p in replica.objective.model.named_parameters() if p.requires_grad and p in stepped}
        self.names: list[str] = list(named)
        self.parameters: list[Tensor] = list(named.values())  # as the optimizer holds them
        self.sketcher = Sketcher.of(self.parameters)

    def key(self, amp: str) -> str:
        """Cells with one key run the very same trials, as a bf16 cell's in fp32 are those of its fp32 neighbour."""
        return repr([replace(self.cell, amp=amp), getattr(self.replica, "blocks", None)])

    def run(self, update: GlobalBatch, amp: str, expected: Expected | None, reset: Callable[[], None]) -> list[Any]:
        """Two runs of the step. A clip that fires hides a wrong scale, so one has clipping off. A clip that does not
        fire hides where it was placed, so the other has a very low threshold. Call it inside `Replica.whole`.
        """
        if expected is None:
            return [Fact(Seen.NO_FP32_PROBE)]
        if not expected.usable:
            return [Fact(Seen.UNUSABLE_GRADIENT, {"step": update.step, "precision": amp, "zero": expected.norm == 0})]
        thresholds = [None] if self.cell.clip == "none" else [None, TIGHT * expected.norm]
        compiled, self.replica.compiled = self.replica.compiled, None
        probes = [self._trial(update, amp, expected, threshold, reset) for threshold in thresholds]
        self.replica.compiled = compiled
        return probes

    def _trial(
        self, update: GlobalBatch, amp: str, expected: Expected, threshold: float | None, reset: Callable[[], None]
    ) -> Probe:
        cell = replace(self.cell, amp=amp)
        cell = replace(cell, clip="none") if threshold is None else replace(cell, max_norm=threshold)
        scale = expected.scale
        while True:
            reset()
            with self.replica.as_trained():
                row, gaps = self._recorded_step(
                    cell, update, scale, lambda got: expected.compare(got, self.names, threshold)
                )
            if scale <= 1 or not self.group.sum([float(row.skipped)])[0]:
                break
            scale /= 4
        sketch = self.sketcher(expected.total.gradients())
        return Probe(self._joined(row), amp, amp == self.cell.amp, threshold, *gaps, expected=sketch)

    def _recorded_step(
        self,
        cell: Cell,
        update: GlobalBatch,
        scale: float,
        compare: Callable[[Iterable[Tensor | None]], tuple[Gap, Gap]],
    ) -> tuple[Row, tuple[Gap, Gap]]:
        rows: list[Row] = []
        gaps: list[tuple[Gap, Gap]] = []

        def look() -> None:
            gaps.append(compare(None if p.grad is None else gathered(p.grad) for p in self.parameters))

        stand_in = StandIn(self.parameters, look)
        scaler = torch.amp.GradScaler(self.group.device.type, init_scale=scale, enabled=cell.amp == "fp16")
        with Recorder(lambda row, _: rows.append(row), site=lambda: None) as recorder:
            recorder.tracks.append(track := Track())
            track.watch(list(map(self.replica.weight, self.parameters)), self.sketcher)
            track.step = update.step - 1
            self.replica.watch_loss = functools.partial(_watch_loss, recorder)
            training_step.step(cell, self.replica, stand_in, scaler, update)
            self.replica.watch_loss = None
            if not rows:  # This rank had no gradient to step with.
                stand_in.step()
        if not gaps:  # The scaler found an overflow and skipped the step.
            gaps.append(compare(torch.full(p.shape, math.inf, dtype=p.dtype) for p in self.parameters))
        return rows[0], gaps[0]

    def _joined(self, row: Row) -> Row:
        """As if this rank had held whole parameters."""
        if not row.shards:
            return row
        every: list[Any] = [None] * self.group.rank_info.world_size
        dist.all_gather_object(every, [row])
        return shards.joined(every)[self.group.rank_info.rank][0]


def _watch_loss(recorder: Recorder, name: str, loss: Tensor, count: float) -> None:
    recorder.watch_loss(loss, lambda weight: Term(name or "loss", count, float(weight)))
