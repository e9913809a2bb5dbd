"""One cell of a task, from its first evaluation to its last update."""

import os
import time
from dataclasses import asdict
from typing import IO, Any

import torch
import torch.distributed as dist

from sweepgrad import ledger
from sweepgrad.folder import history
from sweepgrad.folder.files import Json, write_json
from sweepgrad.folder.fit import Fit
from sweepgrad.folder.round import Heartbeat
from sweepgrad.folder.store import CellFolder
from sweepgrad.ledger import Fact, Seen
from sweepgrad.measure.movement import Mover
from sweepgrad.measure.sketch import Sketcher
from sweepgrad.runtime.randomness import seed_all
from sweepgrad.spec import inputs
from sweepgrad.spec.cell import Cell
from sweepgrad.training import checkpoint, compiling, lost_writes
from sweepgrad.training import step as training_step
from sweepgrad.training.cache import RankCache
from sweepgrad.training.data import Feed
from sweepgrad.training.evaluation import Evaluator
from sweepgrad.training.figures import Measured
from sweepgrad.training.fsdp import Sharded
from sweepgrad.training.means import no_means
from sweepgrad.training.memory import MemoryMeter
from sweepgrad.training.optimizing import Schedule, build_optimizer, highest
from sweepgrad.training.parallel import parallelize
from sweepgrad.training.probing import Prober
from sweepgrad.training.totals import Totals

WARM_UP = 2  # updates after each start that are not timed
LOOK_EVERY = 10  # updates: under FSDP, has a forward changed the gathered weights?
SAVE, PAUSE = 1, 2**12  # signals between ranks; only rank 0 sends SAVE, so their sum can be taken apart


class Run:
    """Every rank makes the same calls. Rank 0 writes the history."""

    def __init__(
        self, cell: Cell, feed: Feed, folder: CellFolder, cache: RankCache, heartbeat: Heartbeat, fit: Fit | None
    ) -> None:
        """`fit`: this is a reference whose whole batch did not fit, and `cell` holds its number of micro-batches."""
        self.fit = fit
        self.cell, self.folder, self.cache, self.heartbeat, self.group = cell, folder, cache, heartbeat, cache.group
        self.rank = self.group.rank_info.rank
        self.feed = feed
        self.meter = MemoryMeter(self.group.device)
        objective, self.preflight = cache.objective(cell)
        self.replica = parallelize(objective, cell, feed, self.preflight, folder, heartbeat)
        self.compiled_before = compiling.seconds(), compiling.graphs()
        self.model = self.replica.objective.model
        self.optimizer, optimizer_name = build_optimizer(self.feed.task, self.model, cell)
        self.resolved: Json = {"optimizer": optimizer_name, "lr": highest(self.optimizer, "lr")}
        self.resolved |= {"weight_decay": highest(self.optimizer, "weight_decay")}
        self.steps = feed.steps(cell)
        self.schedule = Schedule(feed.task, self.optimizer, cell, self.steps)
        self.scaler = torch.amp.GradScaler(self.group.device.type, enabled=cell.amp == "fp16")
        self.replica.refresh()  # Only now: the task's optimizer may have frozen a part of the model.
        self.prober = self._new_prober()
        self.evaluator = Evaluator(self.replica.objective, cell, self.rank, self.preflight, heartbeat.beat)
        self.mover = Mover(list(map(self.replica.weight, self.prober.trials.parameters)) if cell.probe else [])
        if self.mover.halves:
            self.optimizer.register_step_pre_hook(lambda optimizer, *_: self.mover.before_step(optimizer))
        self.totals = Totals()

    def _new_prober(self) -> Prober:
        shared = self.cache.shared
        return Prober(self.cell, self.replica, self.optimizer, self.feed, shared, self.preflight, self.heartbeat)

    def _follow_freezing(self) -> None:
        if self.replica.refresh():
            self.prober = self._new_prober()

    def train(self, checkpoint_every_s: float) -> bool:
        """False if it was told to pause, and saved a checkpoint."""
        self._resume()
        first, saved = self.totals.step + 1, time.monotonic()
        self.timed_from = first + WARM_UP
        self.heartbeat.announce(phase="train", step=self.totals.step, steps=self.steps)
        with open(self.folder.history_file if self.rank == 0 else os.devnull, "a", buffering=1) as log:
            if first == 1 and self.feed.task.eval is not None:
                log.write(history.line({"step": 0, "examples_seen": 0} | self._evaluate()))
            for step in range(first, self.steps + 1):
                due = self.rank == 0 and time.monotonic() - saved > checkpoint_every_s
                own = (SAVE if due else 0) + (PAUSE if self.heartbeat.told_to_pause else 0)
                signals = self._update(step, own, log)
                self.heartbeat.beat(step=step)
                if signals and step < self.steps:
                    self._checkpoint(log)
                    saved = time.monotonic()
                    if signals >= PAUSE:
                        return False
            _make_durable(log)
        return True

    def _update(self, step: int, signals: int, log: IO[str]) -> int:
        update, cell, timed = self.feed.update(step), self.cell, step >= self.timed_from
        self._follow_freezing()
        entries = self.prober.before(update, step == self.steps, self.scaler, self.folder.too_large_file)
        self.totals.ledger += map(ledger.encode, entries)
        errors = [entry.whole.error for entry in entries if isinstance(entry, ledger.Probe)]
        if step < self.steps:
            self.feed.look_ahead(step + 1)
        seed_all(cell.seed, "update", step, self.rank)

        if isinstance(self.replica, Sharded):
            self.replica.looks_for_writes = cell.probe and (step % LOOK_EVERY == 0 or step == self.steps)
        warming_up = not timed and step >= min(WARM_UP, self.steps)
        with self.schedule.update(step), self.meter.update(self.replica, self.optimizer, warming_up):
            started = time.perf_counter() - compiling.seconds()
            if update.count:
                measured, signals = training_step.step(cell, self.replica, self.optimizer, self.scaler, update, signals)
                self.replica.share_buffers()
            else:
                measured, signals = Measured.of_no_step(cell.world_size, self.scaler.get_scale()), 0
            seconds = time.perf_counter() - compiling.seconds() - started
            lr = highest(self.optimizer, "lr")

        if isinstance(self.replica, Sharded):
            self.totals.ledger += map(ledger.encode, lost_writes.take(step))
        if measured.compiled:  # Neither its time nor its memory is that of training.
            timed, self.prober.compiled_anew = False, True
            self.timed_from += warming_up
        if not measured.compiled or (step == self.steps and not self.meter.peak):
            self.meter.peak = max(self.meter.peak, self.meter.latest)
        self.totals.add(update, measured, lr, seconds, self.replica.stopwatch.seconds() if timed else None)
        row: Json = {"step": step, "examples_seen": self.totals.examples_seen, "effective_batch": update.examples}
        row |= {"tokens": update.count, **vars(measured), "lr": lr, "step_seconds": seconds}
        del row["compiled"], row["terms"]
        if errors:
            row["grad_error"] = max(errors)
        row |= self._terms(measured.terms)
        row["samples_per_second"] = update.examples / seconds if timed and update.count else None
        if self._evaluates_after(step):
            row |= self._evaluate()
        if self.rank == 0:
            log.write(history.line(row))
        return signals

    def _evaluates_after(self, step: int) -> bool:
        every = self.cell.eval_every
        return self.feed.task.eval is not None and (step == self.steps or (every > 0 and step % every == 0))

    def _terms(self, own: dict[str, float]) -> Json:
        if not self.preflight.named:
            return {}
        parts: list[Any] = [None] * self.cell.world_size
        dist.all_gather_object(parts, own)
        return {f"loss/{name}": sum(part.get(name, 0.0) for part in parts) for some in parts for name in some}

    def _evaluate(self) -> Json:
        entries: list[Any] = []
        with self.replica.whole():
            self.totals.metrics = self.evaluator.reported()
            if self.rank == 0 and self.totals.step == 0 and self.cell.probe and not self.preflight.collectives:
                entries = self._first_evaluation()
            elif self.rank == 0 and self.totals.step == self.steps:  # A model that has learnt nothing may hide one.
                entries = self._no_means()
        self.totals.ledger += map(ledger.encode, entries)
        return {f"eval/{name}": value for name, value in self.totals.metrics.items()}

    def _first_evaluation(self) -> list[Any]:
        if self.evaluator.collectives:  # This rank cannot evaluate alone, so they are held against the reference's.
            return [Fact(Seen.GATHERED_METRICS, self.totals.metrics)]
        weights = self.prober.sketcher(self.prober.parameters)
        exact, facts = self.cache.first_metrics(self.cell, weights, lambda: (self.evaluator.exact(), self._no_means()))
        return [ledger.Evaluation(self.totals.metrics, exact), *facts]

    def _no_means(self) -> list[Fact]:
        return [Fact(Seen.NO_MEAN, found) for found in no_means(self.evaluator)]

    def _checkpoint(self, log: IO[str]) -> None:
        self.heartbeat.announce(phase="checkpoint")
        _make_durable(log)
        self._follow_freezing()  # A probe that this calls for is still due after a resume.
        own = {
            "tally": asdict(self.totals) | {"compiling": self.compile_seconds()},
            "scaler": self.scaler.state_dict(),
            "probed": self.prober.kinds,
            "peak": self.meter.peak,
        }
        checkpoint.save(self.folder, self.group, self.totals.step, own, self.model, self.optimizer, self._alike())
        self.heartbeat.announce(phase="train")

    def _alike(self) -> bool:
        """All ranks hold the same model."""
        if isinstance(self.replica, Sharded) or not self.totals.syncs or self.preflight.changes_weights:
            return False
        fingerprints: list[Any] = [None] * self.cell.world_size
        weights = self.replica.trainable
        dist.all_gather_object(fingerprints, Sketcher.of(weights)(weights).tobytes())
        return len(set(fingerprints)) == 1

    def compile_seconds(self) -> float:
        return self.totals.compiling + compiling.seconds() - self.compiled_before[0]

    def _resume(self) -> None:
        # A requeued job has no driver to notice that the task's data changed while it waited.
        if self.rank == 0 and inputs.changed(self.folder.inputs(), {}):
            self.folder.start_over()
        dist.barrier()
        saved = checkpoint.load(self.folder, self.group, self.model)
        if saved:
            own, optimizer = saved
            self._follow_freezing()
            self.totals, self.prober.kinds, self.meter.peak = Totals(**own["tally"]), own["probed"], own["peak"]
            self.schedule.skip(self.totals.step)
            self.optimizer.load_state_dict(optimizer)
            self.scaler.load_state_dict(own["scaler"])
            self.feed.move_on(self.totals.step + 1)
        if self.rank == 0:
            if self.cache.inputs != self.folder.inputs():
                write_json(self.folder.inputs_file, self.cache.inputs)
            kept = [row for row in self.folder.history() if row["step"] <= self.totals.step] if saved else []
            history.write(self.folder.history_file, kept, durable=bool(saved))


def _make_durable(log: IO[str]) -> None:
    if log.name != os.devnull:
        os.fsync(log.fileno())
