"""The function that submitit runs: launch ranks round after round, until each of the job's cells has a record.

A failure ends its round and costs one cell. The next round gets new ranks.
"""

import contextlib
import os
import shutil
import signal
import time
from collections import Counter
from dataclasses import replace

import psutil
import submitit

from sweepgrad import report, tracking
from sweepgrad.audit import summary
from sweepgrad.audit.replay.plan import Replays
from sweepgrad.folder import fit, provenance
from sweepgrad.folder.files import Json, write_json
from sweepgrad.folder.reader import Reader
from sweepgrad.folder.round import SPLIT_PHASE, Round
from sweepgrad.folder.store import Store
from sweepgrad.jobs import failures, slurm
from sweepgrad.jobs.failures import Failure
from sweepgrad.jobs.forked import Forked, import_torch
from sweepgrad.jobs.job import Job, load_job
from sweepgrad.jobs.rank import rank_main
from sweepgrad.jobs.usage import Usage
from sweepgrad.jobs.watch import alive
from sweepgrad.ledger import Replay
from sweepgrad.spec.cell import Cell
from sweepgrad.spec.environment import set_variables

LOCAL_LOCK = "local-job"
STARTING_S = 60  # added to the hang timeout while ranks are still importing
LEAVING_S = 5  # the time that a script's ranks get to exit, once all are done
GRACE_S = 20  # the time that preempted ranks get for a checkpoint
MOST_AGAIN = 2  # further tries that the ranks of one cell may ask for


class Interrupted(Exception):
    """The job must end, and it is no cell's fault."""


def supervise(folder: str, name: str) -> None:
    job = load_job(Store(folder), name)
    assert job is not None
    os.chdir(job.workdir)
    with open(job.log, "a") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    # A local job gets back the variables that were changed to start it.
    set_variables({"WANDB_SERVICE": None} | (job.local["environment"] if job.local else {}) | job.variables)
    supervisor = Supervisor(job)
    # Ranks inherit the lock, so a new job waits until all that is left of a killed one has gone.
    with job.store.lock(LOCAL_LOCK) if job.local else contextlib.nullcontext():
        try:
            supervisor.run()
        except Interrupted:
            job.set_state(state="interrupted")


class Supervisor:
    def __init__(self, job: Job) -> None:
        self.job, self.store, self.plan = job, job.store, job.store.plan()
        self.terminated_at: float | None = None
        self.out_of_time = False
        self.ended_any = False
        self.asked_again: Counter[str] = Counter()
        self.provenance: Json = {}  # of the latest round that was no replay
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "terminated_at", self.terminated_at or time.monotonic()))
        signal.signal(signal.SIGUSR2, lambda *_: setattr(self, "out_of_time", True))

    def run(self) -> None:
        self.job.set_state(state="running", pid=os.getpid(), started=psutil.Process().create_time())
        if self.job.local and self.job.state().get("cancelled"):  # before there was a process to signal
            raise Interrupted
        for stale in self.job.rounds():
            shutil.rmtree(stale.path, ignore_errors=True)
        with tracking.publishing(self.store, self.job.cells):
            while cells := self._next_round():
                self._check_interrupted()
                if self.out_of_time and self.ended_any:
                    self._requeue(cells[0])
                    continue
                self._run_cells(cells)
                self.ended_any = True
            self.job.set_state(state="judging")
        if self.job.slurm:  # There may be no driver.
            report.write_files(Reader(self.store))
        self.job.set_state(state="ended")

    def _pending(self) -> list[str]:
        return [cell for cell in self.job.cells if self.store.cell(cell).record() is None]

    def _next_round(self) -> list[str]:
        """Cells that can run one after another in the same processes. A script always gets new ones."""

        def kind(cell: str) -> tuple[object, ...]:
            entry = self.plan.entries[cell]
            return (
                entry.settings.world_size,
                entry.settings.device,
                entry.source,
                entry.settings.script and cell,
            )

        pending = self._pending()
        return [cell for cell in pending if kind(cell) == kind(pending[0])]

    def _run_cells(self, cells: list[str]) -> None:
        entry, folder = self.plan.entries[cells[0]], self.store.cell(cells[0])
        started, tried = time.monotonic(), fit.Fit.read(folder)
        failure, reports = self._round(cells, self.job.hang_timeout_s)
        if failure:
            self._record(failure, cells)
        elif entry.settings.script and reports:
            # With frozen random numbers, a rejection-sampling loop never ends.
            patience = min(self.job.hang_timeout_s, 20 + time.monotonic() - started)
            Replays(folder, entry, lambda replay: bool(self._round(cells, patience, replay)[1])).run()
            if self.out_of_time and self.ended_any:  # Its replays were cut short, so it starts again in the next job.
                return
            summary.finish(self.store, cells[0], entry, reports, self.provenance)
        elif not (self.out_of_time or folder.record() or folder.checkpoints.exists() or fit.Fit.read(folder) != tried):
            self._record(Failure(cells[0], None, "The ranks ended without a result."), cells)

    def _round(
        self, cells: list[str], patience: float, replay: Replay | None = None
    ) -> tuple[Failure | None, dict[int, Json]]:
        """The first failure if there was one, and what the ranks of a script reported."""
        round, settings = self.job.new_round(), self.plan.entries[cells[0]].settings
        settings = replace(settings, world_size=1) if replay and replay.alone else settings
        folder = self.store.cell(cells[0])
        folder.discard_script_files(of_a_replay=bool(replay))  # those of an earlier try
        if not replay:
            provenance.begin(self.store, round, cells, self.plan.entries[cells[0]])
        ranks = self._launch(round, cells, settings.world_size, replay)
        try:
            usage = Usage(self.store, round, ranks.pids if isinstance(ranks, Forked) and self._samples(replay) else {})
            failure = self._watch(ranks, round, settings, patience, usage)
        finally:
            ranks.stop()
            folder.discard_script_files(of_a_replay=True)
            if settings.script:
                round.discard_temporary_files()
        if len(reports := round.read("done")) == settings.world_size:  # How the ranks then left no longer matters.
            failure = None
        if failure and self.job.slurm:  # A preempted job's ranks may die before its supervisor hears of it.
            with contextlib.suppress(slurm.SlurmError):
                entry = slurm.queued([self.job], inside=True).get(self.job.name)
                if entry is None or entry.state != "RUNNING":
                    raise Interrupted
        self._check_interrupted()
        if not replay:
            self.provenance = provenance.of_round(round)
        shutil.rmtree(round.path, ignore_errors=True)
        return failure, reports if len(reports) == settings.world_size else {}

    def _samples(self, replay: Replay | None) -> bool:
        return bool(self.plan.wandb.get("system_metrics")) and not replay

    def _launch(self, round: Round, cells: list[str], size: int, replay: Replay | None) -> Forked | slurm.Step:
        orders = {
            "folder": str(self.store.path),
            "cells": [(cell, self.plan.entries[cell].to_json()) for cell in cells],
            "world_size": size,
            "threads": self.job.threads,
            "checkpoint_every_s": self.job.checkpoint_every_s,
            "script": bool(self.plan.entries[cells[0]].settings.script),
            "replay": replay and vars(replay),
        }
        if self.job.slurm:
            write_json(round.orders_file, orders | {"cores": None, "system_metrics": self._samples(replay)})
            return slurm.Step(self.job, round, alone=bool(replay and replay.alone))
        import_torch(self.job.threads, bool(orders["script"]))
        self._check_interrupted()
        orders["cores"] = len(os.sched_getaffinity(0))
        return Forked(round, range(size), lambda rank: rank_main(round, orders, rank, rank, size))

    def _watch(
        self, ranks: Forked | slurm.Step, round: Round, settings: Cell, patience: float, usage: Usage
    ) -> Failure | None:
        heartbeats: dict[int, Json] = {}
        looked = heard = time.monotonic()
        while (code := ranks.poll()) is None:
            time.sleep(0.02)
            now = time.monotonic()
            if now - looked < 0.5:
                continue
            looked = now
            usage.sample()
            self._check_interrupted(grace=GRACE_S if self.job.slurm else 0)
            if self.out_of_time or self.terminated_at:
                if settings.script and self.ended_any:  # It cannot checkpoint, so it starts again in the next job.
                    return None
                round.pause_file.touch()
            if (latest := round.read("pulse")) != heartbeats:
                heartbeats, heard = latest, now
            elif now - heard > LEAVING_S and len(round.read("done")) == settings.world_size:
                return None
            elif now - heard > patience + STARTING_S * (len(heartbeats) < settings.world_size):
                ranks.signal(signal.SIGUSR1)
                time.sleep(2 if self.job.slurm else 0.5)
                return failures.hang(round, settings.world_size, patience)
        return failures.first_failure(round, self.job.log) if code else None

    def _check_interrupted(self, grace: float = 0) -> None:
        if self.terminated_at is not None and time.monotonic() - self.terminated_at >= grace:
            raise Interrupted
        if self.job.local and not alive(self.job.local["pid"], self.job.local["started"]):
            raise Interrupted

    def _record(self, failure: Failure, cells: list[str]) -> None:
        pending = [cell for cell in cells if self.store.cell(cell).record() is None]
        if failure.cell not in pending and failure.cell and len(pending) < len(cells):
            return  # It came after that cell's record was written, so nothing was lost.
        cell = failure.cell if failure.cell in pending else pending[0]
        folder, entry = self.store.cell(cell), self.plan.entries[cell]
        if failure.again and self.asked_again[cell] < MOST_AGAIN:
            self.asked_again[cell] += 1
            return
        if failure.phase == SPLIT_PHASE and not folder.too_large_file.exists():
            folder.too_large_file.touch()  # Killed while it held the whole batch: try again without.
            return
        if (
            failure.cell
            and entry.settings.task
            and entry.reference == cell
            and (failure.killed or failure.out_of_memory)
        ):
            if failure.phase == fit.PHASE or fit.split_further(folder, entry.settings.batch, failure.killed):
                return
            folder.fit_file.unlink(missing_ok=True)  # The next run may have more memory.
        log = folder.log(failure.rank or 0) if failure.cell else self.job.log
        if entry.settings.script and failure.cell:
            failure = failures.with_output(failure, log)
            if (written := folder.script_files(of_a_replay=False)).inside.exists() or written.outside.exists():
                failure = failures.with_advice_on_files(failure)
            warnings = folder.unguarded(entry.settings.world_size)
            failure = replace(failure, exception="\n".join([failure.exception, *warnings]))
        if self.job.slurm and failure.killed:
            failure = replace(failure, exception=f"{failure.exception} {failures.MORE_MEMORY}")
        alike = [cell] if failure.cell else pending
        if failure.of_the_task and not entry.settings.script:
            alike = [other for other in self._pending() if self._task_of(other) == self._task_of(cell)]
        for other in alike:
            failure.record(self.store, other, log, self.provenance)

    def _task_of(self, cell: str) -> list[object]:
        settings = self.plan.entries[cell].settings
        keys = "task task_args seed device optimizer weight_decay schedule steps epochs num_workers"
        return [getattr(settings, key) for key in keys.split()]

    def _requeue(self, cell: str) -> None:
        """The time limit is near, and the running cell has saved itself."""
        assert self.job.slurm is not None
        requeues = self.job.state().get("requeues", 0)
        if requeues >= self.job.slurm["max_num_timeout"]:
            exception = (
                f"The job reached its time limit {requeues + 1} times. Run the same command again to go on, "
                "or raise hydra.launcher.timeout_min."
            )
            for other in self._pending():
                Failure(cell, None, exception).record(self.store, other, self.job.log, self.provenance)
            return
        self.job.set_state(requeues=requeues + 1, state="interrupted")
        slurm.run("scontrol", "requeue", submitit.JobEnvironment().job_id)
        deadline = time.monotonic() + GRACE_S
        while self.terminated_at is None and time.monotonic() < deadline:  # To exit first could count as finishing.
            time.sleep(0.1)
        raise Interrupted
