"""Probes: run a cell's own step without changing the model, and compare its gradient with the replay's."""

import contextlib
import functools
import math
import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from sweepgrad.diagnosis.evidence.precision import BATCHES
from sweepgrad.folder.round import SPLIT_PHASE, Heartbeat
from sweepgrad.ledger import Fact, Gap, Precision, Probe, Row, Seen, Split, Start, Term
from sweepgrad.probes import precision
from sweepgrad.probes.replay import Expected, Replay
from sweepgrad.probes.split import Examples, check_split, loss_gap
from sweepgrad.recorder.recorder import Recorder
from sweepgrad.recorder.sketch import Sketcher
from sweepgrad.recorder.track import Track
from sweepgrad.recorder.weights import Weight
from sweepgrad.runtime import collating
from sweepgrad.runtime.batches import collate
from sweepgrad.runtime.numerics import without_tf32
from sweepgrad.runtime.randomness import FrozenRandomness, seed_all
from sweepgrad.runtime.snapshot import Snapshot
from sweepgrad.runtime.terms import Terms
from sweepgrad.spec.cell import Cell
from sweepgrad.training import step as training_step
from sweepgrad.training.data import Feed, GlobalBatch
from sweepgrad.training.preflight import Preflight
from sweepgrad.training.replica import Replica
from sweepgrad.training.sources import cut

TIGHT = 0.01  # times the gradient's norm: a max_norm so low that the clip fires, wherever it is placed
SCANNED, SCAN_SECONDS = 12, 10  # later updates whose losses are looked at, while time allows
RETRIES = 3  # updates to try while the gradient is zero or not finite


@dataclass
class SharedProbes:
    """What cells with the same task, layout and first weights share, so that it is worked out once."""

    weights: bytes = b""
    expected: dict[str, Expected | None] = field(default_factory=dict)  # fp32 and at most one other precision
    entries: list[Start | Split | Fact] | None = None
    precisions: dict[str, list[Precision]] = field(default_factory=dict)


class StandIn(torch.optim.Optimizer):
    """Takes the optimizer's place in a trial: it looks at the gradient and moves nothing."""

    def __init__(self, parameters: list[Tensor], look: Callable[[], None]) -> None:
        super().__init__(parameters, {})
        self.look = look

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        self.look()


class Prober:
    """Probes the first update, and the first with uneven or empty micro-batches: a wrong loss weight needs those."""

    def __init__(
        self,
        cell: Cell,
        replica: Replica,
        optimizer: Any,
        feed: Feed,
        shared: SharedProbes,
        preflight: Preflight,
        heartbeat: Heartbeat,
    ) -> None:
        self.cell, self.replica, self.feed, self.shared, self.heartbeat = cell, replica, feed, shared, heartbeat
        self.model, self.group, self.preflight = replica.objective.model, replica.group, preflight
        stepped = {p for group in optimizer.param_groups for p in group["params"]}
        named = {name: p for name, p in self.model.named_parameters() if p.requires_grad and p in stepped}
        self.names: list[str] = list(named)
        self.parameters: list[Tensor] = list(named.values())
        self.sketcher = Sketcher.of(self.parameters)
        self.kinds: list[str] = []  # as from _kinds, of the updates so far; "wasted" for a zero or infinite gradient

    def wants(self, update: GlobalBatch) -> bool:
        return self.cell.probe and not set(_kinds(update)) <= set(self.kinds)

    @without_tf32()
    def probe(self, update: GlobalBatch, scale: float, small_split: bool) -> list[Any]:
        """Ledger entries. Weights, buffers, optimizer and scaler are left as they were; each update seeds itself."""
        self.heartbeat.announce(phase="probe")
        snapshot = Snapshot(self.model)

        def reset() -> None:
            self.heartbeat.beat()
            snapshot.restore()
            seed_all(self.cell.seed, "update", update.step, self.group.seat.rank)

        shared = self._shared_probes(update)
        replay = Replay(self.replica.objective, self.parameters, _weighted(update), reset)
        precisions = list(dict.fromkeys([self.cell.amp, "fp32"]))
        shared.expected = {name: found for name, found in shared.expected.items() if name in precisions}
        for name in precisions:
            if name not in shared.expected:
                start = max(scale, 1.0) if name == "fp16" else 1.0
                shared.expected[name] = replay.expected(name, start, self.cell.pieces, optional=name != self.cell.amp)

        entries: list[Any] = []
        for name in precisions:
            entries += self._trials(update, name, shared.expected, reset)
        told = any(isinstance(entry, Probe) for entry in entries)
        if set(self.kinds) <= {"wasted"} and told:
            if shared.entries is None:
                shared.entries = [self._start(update, replay)]
                self.group.free_gpu_memory()
                shared.entries += self._split(update, small_split, reset, ())
                seen = {Seen.COLLECTIVES: self.preflight.collectives, Seen.UNREPEATABLE: self.preflight.unrepeatable}
                shared.entries += [Fact(name) for name, holds in seen.items() if holds]
            entries += shared.entries + self._precision(update, replay, shared)
        elif told and (earlier := _terms_of(self.kinds)) < _terms_of(self.kinds + _kinds(update)):
            entries += self._split(update, small_split, reset, earlier)
        self.kinds += _kinds(update) if told or self.kinds.count("wasted") >= RETRIES else ["wasted"]
        snapshot.restore()
        self.group.free_gpu_memory()
        self.heartbeat.announce(phase="train")
        return entries

    def _shared_probes(self, update: GlobalBatch) -> SharedProbes:
        if update.step > 1:
            self.shared.expected.clear()  # Their memory is needed now.
            return SharedProbes()
        weights = self.sketcher(self.parameters).tobytes() + repr(self.names).encode()
        if self.group.sum([float(weights != self.shared.weights)])[0]:  # All ranks must replay, or none.
            self.shared.weights, self.shared.expected, self.shared.entries = weights, {}, None
            self.shared.precisions = {}
        return self.shared

    def _precision(self, update: GlobalBatch, replay: Replay, shared: SharedProbes) -> list[Precision]:
        amp, exact, low = self.cell.amp, shared.expected["fp32"], shared.expected[self.cell.amp]
        if amp == "fp32" or self.preflight.unrepeatable or not (exact and low and exact.usable):
            return []
        if amp not in shared.precisions:
            updates = (self.feed.update(update.step + later) if later else update for later in range(BATCHES))
            pieces = (_weighted(one) for one in updates if one.count)
            shared.precisions[amp] = precision.measure(replay, self.model, self.names, amp, (exact, low), pieces)
        return shared.precisions[amp]

    def _trials(
        self, update: GlobalBatch, name: str, found: dict[str, Expected | None], reset: Callable[[], None]
    ) -> list[Any]:
        """Two runs of the step. A clip that fires hides a wrong scale, so one has clipping off. A clip that does not
        fire hides where it was placed, so the other has a very low threshold.
        """
        expected = found[name]
        if expected is None:
            return [Fact(Seen.NO_FP32_PROBE)]
        if not expected.usable:
            return [Fact(Seen.UNUSABLE_GRADIENT, {"step": update.step, "precision": name, "zero": expected.norm == 0})]
        thresholds = [None] if self.cell.clip == "none" else [None, TIGHT * expected.norm]
        return [self._trial(update, name, expected, threshold, reset) for threshold in thresholds]

    def _trial(
        self, update: GlobalBatch, name: str, expected: Expected, threshold: float | None, reset: Callable[[], None]
    ) -> Probe:
        cell = (
            replace(self.cell, amp=name, clip="none")
            if threshold is None
            else replace(self.cell, amp=name, max_norm=threshold)
        )
        scale = expected.scale
        while True:
            reset()
            row, gaps = self._recorded_step(
                cell, update, scale, lambda got: expected.compare(got, self.names, threshold)
            )
            if scale <= 1 or not self.group.sum([float(row.skipped)])[0]:
                break
            scale /= 4
        sketch = self.sketcher(expected.total.gradients())
        return Probe(row, name, name == self.cell.amp, threshold, *gaps, expected=sketch)

    def _recorded_step(
        self, cell: Cell, update: GlobalBatch, scale: float, compare: Callable[[list[Tensor | None]], tuple[Gap, Gap]]
    ) -> tuple[Row, tuple[Gap, Gap]]:
        rows: list[Row] = []
        gaps: list[tuple[Gap, Gap]] = []
        stand_in = StandIn(self.parameters, lambda: gaps.append(compare([p.grad for p in self.parameters])))
        scaler = torch.amp.GradScaler(self.group.device.type, init_scale=scale, enabled=cell.amp == "fp16")
        with Recorder(lambda row, _: rows.append(row), site=lambda: None) as recorder:
            recorder.tracks.append(track := Track())
            track.watch(list(map(Weight, self.parameters)), self.sketcher)
            track.step = update.step - 1
            self.replica.watch_loss = functools.partial(_watch_loss, recorder)
            training_step.step(cell, self.replica, stand_in, scaler, update)
            self.replica.watch_loss = None
            if not rows:  # This rank had no gradient to step with.
                stand_in.step()
        if not gaps:  # The scaler found an overflow and skipped the step.
            gaps.append(compare([torch.full_like(p, math.inf) for p in self.parameters]))
        return rows[0], gaps[0]

    def _start(self, update: GlobalBatch, replay: Replay) -> Start:
        """The first gradient in a form that any layout must reproduce: fp32, with frozen random numbers."""

        def seeded_loss(batch: Any) -> Terms:
            seed_all("still", 0)
            return self.replica.objective(batch)

        examples = self.feed.first_examples
        at_random = collating.is_random(functools.partial(collate, self.feed.task), examples)
        data = self.feed.loader.digest(examples[0])
        with FrozenRandomness() as still:
            total = Replay(seeded_loss, self.parameters, replay.pieces, replay.reset).total("fp32", 1.0, optional=True)
        escaped = self.group.sum([float(still.escaped)])[0]
        if total is None or at_random or escaped or update.step > 1 or not total.flat.isfinite().all():
            return Start(self.sketcher(self.parameters), data, None, 0.0)
        return Start(
            self.sketcher(self.parameters), data, self.sketcher(total.gradients()), float(total.magnitudes.norm())
        )

    def _split(
        self, update: GlobalBatch, small: bool, reset: Callable[[], None], earlier: Collection[str]
    ) -> list[Any]:
        """The terms that had something to count `earlier` were checked then."""
        if self.group.seat.rank > 0 or self.preflight.collectives or min(self.cell.pieces, update.examples) == 1:
            return []
        self.heartbeat.announce(phase=SPLIT_PHASE)
        task, named = self.feed.task, self.preflight.named

        def check(step: int, parts: list[Examples]) -> list[Any]:
            reset()
            wanted = (lambda name: name not in earlier) if named else None
            found = check_split(task, self.model, self.names, parts, small, self.heartbeat.beat, wanted)
            return [replace(one, step=step) if isinstance(one, Split) else one for one in found]

        found = check(update.step, self.feed.pieces(update.step))
        if not found or not all(isinstance(one, Split) and one.gap.score <= 1 for one in found):
            return found
        whole, deadline = found[0].whole_update, time.monotonic() + SCAN_SECONDS
        if whole and task.count and not named:
            return found
        # A loss that ignores some labels looks like a mean over examples in any batch that happens to have none.
        with contextlib.suppress(Exception):  # What goes wrong in a later update is for that update to report.
            for step, parts in self._more_batches(update.step, None if whole else found[0].examples):
                reset()
                if loss_gap(task, self.model, parts, self.preflight.draws) > 1e-5:
                    splits = [one for one in check(step, parts) if isinstance(one, Split) and one.gap.score > 1]
                    return [replace(one, whole_update=whole and one.whole_update) for one in splits] or found
                if time.monotonic() > deadline:
                    break
        return found

    def _more_batches(self, first: int, size: int | None) -> Iterator[tuple[int, list[Examples]]]:
        """Later updates in their pieces. If only `size` examples fit, this one too, in batches of that many."""
        for step in range(first + (size is None), first + 1 + SCANNED):
            pieces = self.feed.pieces(step)
            if size is None:
                yield step, pieces
                continue
            examples = [example for piece in pieces for example in piece]
            count = -(-len(examples) // size)
            batches = (examples[start::count] for start in range(count))  # Neighbours may be of one length.
            yield from ((step, cut(batch, 2)) for batch in batches if len(batch) > 1)


def _weighted(update: GlobalBatch) -> precision.Pieces:
    return [(micro.batch, update.shares(micro)) for micro in update.micro_batches if micro.batch is not None]


def _kinds(update: GlobalBatch) -> list[str]:
    """For each count that is not 0: how it is spread over the micro-batches, and then its name."""
    spreads = {name: {own.get(name, 0.0) for own in update.counts} for name, total in update.totals.items() if total}
    return [
        f"{'empty' if 0 in counts else 'even' if len(counts) == 1 else 'uneven'} {name}".strip()
        for name, counts in spreads.items()
    ]


def _terms_of(kinds: list[str]) -> set[str]:
    return {kind.partition(" ")[2] for kind in kinds if kind != "wasted"}


def _watch_loss(recorder: Recorder, name: str, loss: Tensor, count: float) -> None:
    recorder.watch_loss(loss, lambda weight: Term(name or "loss", count, float(weight)))
