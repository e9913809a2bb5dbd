"""Probes: run a cell's own step without changing the model, and compare its gradient with the replay's."""

import contextlib
import functools
import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from sweepgrad.diagnosis.evidence.precision import BATCHES
from sweepgrad.folder.round import SPLIT_PHASE, Heartbeat
from sweepgrad.ledger import Fact, Precision, Probe, Seen, Split, Start
from sweepgrad.probes import budget, precision
from sweepgrad.probes.replay import Expected, Replay
from sweepgrad.probes.split import Examples, check_split, loss_gap
from sweepgrad.runtime import collating
from sweepgrad.runtime.batches import collate
from sweepgrad.runtime.memory import give_back
from sweepgrad.runtime.numerics import without_tf32
from sweepgrad.runtime.randomness import FrozenRandomness, seed_all
from sweepgrad.runtime.snapshot import Snapshot
from sweepgrad.runtime.terms import Terms
from sweepgrad.spec.cell import Cell
from sweepgrad.training.compile_check import CompileCheck
from sweepgrad.training.data import Feed, GlobalBatch
from sweepgrad.training.fsdp import Sharded
from sweepgrad.training.preflight import Preflight
from sweepgrad.training.replica import Replica
from sweepgrad.training.sources import cut
from sweepgrad.training.trials import Trials

KEPT_BYTES = 32 * 2**20  # A larger model's replays are not kept for the next cell.
SCANNED, SCAN_SECONDS = 12, 10  # later updates whose losses are looked at, while time allows
RETRIES = 3  # updates to try while the gradient is zero or not finite


@dataclass
class SharedProbes:
    """What cells with the same task, layout and first weights share, so that it is worked out once."""

    weights: bytes = b""
    expected: dict[str, Expected | None] = field(default_factory=dict)  # fp32 and at most one other precision
    trials: dict[str, list[Any]] = field(default_factory=dict)  # by `Trials.key`
    entries: list[Start | Split | Fact] | None = None
    precisions: dict[str, list[Precision]] = field(default_factory=dict)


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
        self.trials = Trials(cell, replica, optimizer)
        self.names, self.sketcher = self.trials.names, self.trials.sketcher
        self.parameters = list(map(replica.plain, self.trials.parameters))  # They have values inside `Replica.whole`.
        self.kinds: list[str] = []  # as from _kinds, of the updates so far; "wasted" for a zero or infinite gradient
        self.compiled_anew = cell.compile  # since the compiled step was last checked
        self.without_gradient = dict(zip(self.names, self.trials.parameters, strict=True))  # in every step so far
        optimizer.register_step_pre_hook(self._note_gradients)

    def _note_gradients(self, *_: Any) -> None:
        self.without_gradient = {name: p for name, p in self.without_gradient.items() if p.grad is None}

    def before(self, update: GlobalBatch, last: bool, scaler: torch.amp.GradScaler, small_split: Path) -> list[Any]:
        """Ledger entries. Weights, buffers, optimizer and scaler are left as they were; each update seeds itself.

        If the file `small_split` exists, the split check got a rank killed.
        """
        probes = not set(_kinds(update)) <= set(self.kinds)
        compiled = self.cell.compile and update.count and (self.compiled_anew or last)
        if not (self.cell.probe and (probes or compiled)):
            return []
        self.heartbeat.announce(phase="probe")
        entries: list[Any] = []
        lacks = budget.lacking(self.model, self.group.rank_info.local_size)
        if self.group.sum([float(bool(lacks))])[0]:
            self.kinds += _kinds(update)
            entries += [Fact(Seen.NO_ROOM_TO_PROBE, lacks | {"step": update.step})] if lacks else []
        else:
            if probes:
                with without_tf32(), self.replica.whole():
                    entries += self._probe(update, scaler.get_scale(), small_split.exists())
            if compiled and not self.preflight.unrepeatable:
                check = CompileCheck(self.trials, self.feed, self.preflight.draws, self.heartbeat.beat)
                with without_tf32():
                    entries += (found := check.run(update, scaler.get_scale()))
                self.compiled_anew = not found
        self.group.free_gpu_memory()
        self.heartbeat.announce(phase="train")
        return entries

    def _probe(self, update: GlobalBatch, scale: float, small_split: bool) -> list[Any]:
        snapshot, amp, copy = Snapshot(self.model), self.cell.amp, budget.copy_of(self.model)

        def reset() -> None:
            self.heartbeat.beat()
            snapshot.restore()
            if copy > KEPT_BYTES:
                give_back()
            seed_all(self.cell.seed, "update", update.step, self.group.rank_info.rank)

        shared = self._shared_probes(update)
        replay = Replay(self.replica.objective, self.parameters, _weighted(update), reset)
        precisions = list(dict.fromkeys([amp, "fp32"]))
        shared.expected = {name: found for name, found in shared.expected.items() if name in precisions}
        entries: list[Any] = []
        for name in precisions:
            if name not in shared.expected:
                start = max(scale, 1.0) if name == "fp16" else 1.0
                shared.expected[name] = replay.expected(name, start, self.cell.pieces, optional=name != amp)
            if (key := self.trials.key(name)) not in shared.trials:
                shared.trials[key] = self.trials.run(update, name, shared.expected[name], reset)
            entries += [
                replace(e, own_precision=name == amp) if isinstance(e, Probe) else e for e in shared.trials[key]
            ]
        told, quick = any(isinstance(entry, Probe) for entry in entries), self._first_look(shared)
        if copy > KEPT_BYTES:
            shared.expected.clear()
        room = None if small_split else budget.Budget(copy * (1 + len(shared.expected) + self._sharded))

        if set(self.kinds) <= {"wasted"} and told:
            if shared.entries is None:
                shared.entries = [self._start(update, replay)]
                self.group.free_gpu_memory()
                shared.entries += self._split(update, snapshot, room, reset, ())
                seen = {Seen.COLLECTIVES: self.preflight.collectives, Seen.UNREPEATABLE: self.preflight.unrepeatable}
                shared.entries += [Fact(name) for name, holds in seen.items() if holds]
            if quick and amp not in shared.precisions:
                updates = (self.feed.update(update.step + later) if later else update for later in range(BATCHES))
                pieces = (_weighted(one) for one in updates if one.count)
                shared.precisions[amp] = precision.measure(replay, self.model, quick, pieces, self.preflight.draws)
            entries += shared.entries + (shared.precisions[amp] if quick else [])
        elif told and (earlier := _terms_of(self.kinds)) < _terms_of(self.kinds + _kinds(update)):
            entries += self._split(update, snapshot, room, reset, earlier)
        self.kinds += _kinds(update) if told or self.kinds.count("wasted") >= RETRIES else ["wasted"]
        snapshot.restore()
        return entries

    @property
    def _sharded(self) -> bool:
        return isinstance(self.replica, Sharded)

    def _shared_probes(self, update: GlobalBatch) -> SharedProbes:
        if update.step > 1:
            self.shared.expected.clear()  # Their memory is needed now.
            return SharedProbes()
        weights = self.sketcher(self.parameters).tobytes() + repr(self.names).encode()
        if self.group.sum([float(weights != self.shared.weights)])[0]:  # All ranks must replay, or none.
            self.shared.weights, self.shared.expected, self.shared.entries = weights, {}, None
            self.shared.precisions, self.shared.trials = {}, {}
        return self.shared

    def _first_look(self, shared: SharedProbes) -> Precision | None:
        amp, exact, low = self.cell.amp, shared.expected["fp32"], shared.expected[self.cell.amp]
        if amp == "fp32" or self.preflight.unrepeatable or not (exact and low and exact.usable):
            return None
        return precision.first_look(amp, self.names, exact, low)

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
        if total is None or at_random or escaped or update.step > 1 or not total.finite:
            return Start(self.sketcher(self.parameters), data, None, 0.0)
        return Start(
            self.sketcher(self.parameters), data, self.sketcher(total.gradients()), float(total.magnitudes.norm())
        )

    def _split(
        self,
        update: GlobalBatch,
        snapshot: Snapshot,
        room: budget.Budget | None,
        reset: Callable[[], None],
        earlier: Collection[str],
    ) -> list[Any]:
        """The terms that had something to count `earlier` were checked then."""
        if self.group.rank_info.rank > 0 or self.preflight.collectives or min(self.cell.pieces, update.examples) == 1:
            return []
        self.heartbeat.announce(phase=SPLIT_PHASE)
        task, named = self.feed.task, self.preflight.named

        def check(step: int, parts: list[Examples]) -> list[Any]:
            reset()
            wanted = (lambda name: name not in earlier) if named else None
            found = check_split(task, self.model, self.names, parts, snapshot, room, self.heartbeat.beat, wanted)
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
