"""Launch ranks for some cells and watch them: one round for a task's cells, and one for each run of a script."""

import contextlib
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from sweepgrad.audit import summary
from sweepgrad.audit.against.plan import ReplaysAgainst
from sweepgrad.audit.replay.plan import Replays
from sweepgrad.audit.resume.plan import Resumes
from sweepgrad.folder import fit, provenance, readings
from sweepgrad.folder.files import Json, delete, write_json
from sweepgrad.folder.hiding import RoundSecrets
from sweepgrad.folder.plan import Entry, Plan
from sweepgrad.folder.round import Round
from sweepgrad.folder.store import CellFolder
from sweepgrad.jobs import far_ends, handover, script_runs, slurm, threads
from sweepgrad.jobs.failures import Failure
from sweepgrad.jobs.following import Following
from sweepgrad.jobs.forked import Forked
from sweepgrad.jobs.handover import MainRun
from sweepgrad.jobs.job import Job
from sweepgrad.jobs.output import Output
from sweepgrad.jobs.rank import rank_main
from sweepgrad.jobs.signals import Interrupted, Signals, Stale
from sweepgrad.jobs.usage import Usage
from sweepgrad.ledger import Replay
from sweepgrad.sandbox import aftermath
from sweepgrad.sandbox.entry import Sandbox
from sweepgrad.sandbox.preload.loaded import STALE
from sweepgrad.spec import machine

REPLAY_S = 20  # A replay has stalled after this long with no progress, plus all that the main run took.


@dataclass(frozen=True)
class Outcome:
    failure: Failure | None  # It is not recorded yet.
    provenance: Json


def ranks_of(cell: str, entry: Entry) -> tuple[object, ...]:
    """Equal for cells that can run one after another in the same processes. A script always gets new ones."""
    return entry.settings.world_size, entry.settings.device, entry.source, entry.settings.script and cell


class Rounds:
    def __init__(self, job: Job, plan: Plan, signals: Signals, choose_next: Callable[[], int] | None = None) -> None:
        """`choose_next` is called in rank 0 after each of a task's cells. Without it, they run in order."""
        self.job, self.store, self.plan, self.signals, self.choose_next = job, job.store, plan, signals, choose_next
        self.ran_any = False
        self.provenance: Json = {}  # of the latest round that was no replay

    @property
    def must_requeue(self) -> bool:
        """A job gets through some cells first, or it might be requeued for ever."""
        return self.signals.out_of_time and self.ran_any

    def run(self, cells: list[str]) -> Outcome:
        """Starts with the first cell. Ranks that have run it may leave the others to another round."""
        settings = self.plan.entries[cells[0]].settings
        if settings.is_plain:
            outcome = self._run_plainly(cells[0])
        else:
            outcome = self._run_script(cells[0]) if settings.script else self._run_task(cells)
        self.ran_any = True
        return outcome

    def _run_task(self, cells: list[str]) -> Outcome:
        folder = self.store.cell(cells[0])
        tried = fit.Fit.read(folder)
        failure, _ = self._round(cells, self.job.hang_timeout_s)
        got_on = folder.record() or folder.checkpoints.exists() or fit.Fit.read(folder) != tried
        return Outcome(failure or (None if got_on else self._no_result(cells[0])), self.provenance)

    def _run_plainly(self, cell: str) -> Outcome:
        settings, folder = self.plan.entries[cell].settings, self.store.cell(cell)
        if settings.resume_with is None:
            delete(folder.readings)
        attempt = readings.begin(folder)
        live = readings.LiveHistory(folder, settings.world_size, settings.tensor_parallel)
        # Alone it may be silent for hours, so a real run is never taken to hang.
        patience = self.job.hang_timeout_s if settings.probe or self.plan.entries[cell].brief else math.inf
        try:
            failure, reports = self._round([cell], patience, attempt=attempt, meanwhile=live.update)
        finally:
            readings.end(folder, attempt)
            live.update(last=True)
        if not reports:
            return Outcome(failure or self._no_result(cell), self.provenance)
        summary.finish_a_plain_run(folder, settings, live, reports, self.provenance)
        return Outcome(None, self.provenance)

    def _run_script(self, cell: str) -> Outcome:
        entry, folder, main = self.plan.entries[cell], self.store.cell(cell), self._main_run(cell)
        failure, reports, started = main.failure, main.reports, time.monotonic() - main.seconds
        if failure and failure.cut_short and not entry.brief:
            run = partial(self._round, [cell], self.job.hang_timeout_s)
            failure = far_ends.beyond_the_stop(failure, entry.settings.last_update, folder, run)
        if failure and not reports:
            summary.keep_the_updates_made(folder, entry.settings.world_size)
        if not reports:
            return Outcome(failure or self._no_result(cell), self.provenance)
        # With frozen random numbers, a rejection-sampling loop never ends.
        patience, finished = min(self.job.hang_timeout_s, REPLAY_S + int(time.monotonic() - started)), []
        ends = far_ends.FarEnds(folder, entry.settings.world_size, partial(self._round, [cell], patience), entry.brief)

        def launch(replay: Replay) -> str | None:
            failure, reports = ends.replay(replay)
            finished.append(bool(reports))
            return None if reports else failure.in_a_line() if failure else "The ranks ended without a result."

        Resumes(folder, entry, launch).run()
        if entry.settings.against and entry.reference:
            ranks = self.plan.entries[entry.reference].settings.world_size
            ReplaysAgainst(folder, entry, launch, self.store.cell(entry.reference), ranks).run()
        else:
            Replays(folder, entry, launch).run()
        if folder.crowded_file.exists() and not all(finished):
            return Outcome(Failure(cell, None, "Another cell may have got in its way."), self.provenance)
        if not self.must_requeue:  # Or else its replays were cut short, and it starts again in the next job.
            summary.finish(folder, entry, reports, self.provenance)
        return Outcome(None, self.provenance)

    def _main_run(self, cell: str) -> MainRun:
        entry, folder, started = self.plan.entries[cell], self.store.cell(cell), time.monotonic()
        look = self.job.looks.get(cell)
        if look and (run := handover.take(CellFolder(Path(look)), folder)):
            self.provenance = run.provenance
            return run
        delete(folder.readings)
        failure, reports = self._round([cell], self.job.hang_timeout_s)
        run = MainRun(failure, reports, self.provenance, time.monotonic() - started)
        if entry.settings.is_pasted:  # It is a look.
            handover.offer(folder, run)
        return run

    def _no_result(self, cell: str) -> Failure | None:
        return None if self.signals.out_of_time else Failure(cell, None, "The ranks ended without a result.")

    def _round(
        self,
        cells: list[str],
        patience: float,
        replay: Replay | None = None,
        attempt: int = 0,
        meanwhile: Callable[[], None] = lambda: None,
    ) -> tuple[Failure | None, dict[int, Json]]:
        """The first failure if there was one, and what the ranks of a script reported.

        An `attempt` above 0 goes on with the files of the earlier ones. `meanwhile` is called now and then.
        """
        self.signals.check()
        round, entry, folder = self.job.new_round(), self._entry(cells[0], replay), self.store.cell(cells[0])
        is_the_twin = replay and replay.alone and not replay.against
        settings = replace(entry.settings, world_size=1) if is_the_twin else entry.settings
        sandbox = Sandbox(settings, folder, round, bool(replay), entry.brief) if settings.script else None
        secrets = RoundSecrets(round, self.plan.secrets)
        output = Output(secrets)
        if not attempt:
            folder.discard_script_files(of_a_replay=bool(replay))  # those of an earlier try
        if not replay:
            provenance.begin(self.store, round, cells, entry)
        ranks = self._launch(round, cells, settings.world_size, replay, attempt)

        def now_and_then() -> None:
            meanwhile()
            script_runs.keep_the_config(round, folder, secrets)

        try:
            usage = Usage(self.store, round, ranks.pids if isinstance(ranks, Forked) and self._samples(replay) else {})
            failure = Following(self.job, self.signals, usage, output, now_and_then).to_the_end(
                ranks, round, settings, patience, self.ran_any
            )
        finally:
            ranks.stop()
            output.pass_on(last=True)
            script_runs.keep_the_config(round, folder, secrets)
            if sandbox:
                aftermath.clear(sandbox)
        if stale := round.read(STALE):
            round.discard()
            raise Stale(**stale[min(stale)])
        if len(reports := round.read("done")) == settings.world_size:  # How the ranks then left no longer matters.
            failure = None
        # A preempted job's ranks may die before its supervisor hears of it, and a script may then save and end well.
        if (failure or settings.is_plain) and self.job.slurm:
            with contextlib.suppress(slurm.SlurmError):
                queued = slurm.queued([self.job], inside=True).get(self.job.name)
                if queued is None or queued.state != "RUNNING":
                    raise Interrupted
        self.signals.check()
        if not replay:
            self.provenance = provenance.of_round(round)
        if sandbox:
            failure = script_runs.conclude(sandbox, failure, secrets.now(), self.job.variable_stamps)
        failure = failure.without(secrets.now()) if failure else None
        round.discard()
        return failure, reports if len(reports) == settings.world_size else {}

    def _entry(self, cell: str, replay: Replay | None) -> Entry:
        """What runs. A replay of the command that a cell is held against is kept in that cell's folder."""
        entry = self.plan.entries[cell]
        return self.plan.entries[str(entry.reference)] if replay and replay.against and replay.alone else entry

    def _total(self, cell: str) -> int | None:
        """A script that runs to its end is likely to take as many updates as another cell of its layout did."""
        entry = self.plan.entries[cell]
        if entry.settings.steps != "all":
            return entry.settings.steps
        alike = (other for other in self.plan.cells if entry.audit and self.plan.entries[other].audit == entry.audit)
        return next(filter(None, ((self.store.cell(other).record() or {}).get("updates") for other in alike)), None)

    def _samples(self, replay: Replay | None) -> bool:
        return bool(self.plan.wandb.get("system_metrics")) and not replay

    def _launch(
        self, round: Round, cells: list[str], size: int, replay: Replay | None, attempt: int
    ) -> Forked | slurm.Step:
        orders = {
            "folder": str(self.store.path),
            "cells": [(cell, self._entry(cell, replay).to_json()) for cell in cells],
            "world_size": size,
            "threads": self.job.threads,
            "checkpoint_every_s": self.job.checkpoint_every_s,
            "script": bool(self.plan.entries[cells[0]].settings.script),
            "replay": replay and vars(replay),
            "attempt": attempt,
            "total": self._total(cells[0]),
        }
        if self.job.slurm:
            write_json(round.orders_file, orders | {"cores": None, "system_metrics": self._samples(replay)})
            return slurm.Step(self.job, round, size if replay and replay.alone else None)
        orders |= {"cores": machine.cores(), "choose_next": self.choose_next}
        if replay and replay.alone and size == 1:
            orders["threads"] = self._threads_of_the_twin(cells[0])
        return Forked(round, range(size), lambda rank: rank_main(round, orders, rank, rank, size))

    def _threads_of_the_twin(self, cell: str) -> int:
        """One process takes the place of all the cell's ranks, and may have their cores."""
        ranks = self.plan.entries[cell].settings.world_size
        return threads.for_one_process(self.job.threads, ranks, self.store.cell(cell))
