"""Run a sweep on this machine.

submitit's local executor has no queue, and each of its tasks would import torch anew. So the sweep is one submitit
job, whose supervisor imports torch once and then forks the ranks, for several cells at once where they fit.
"""

import contextlib
import os
import signal
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import psutil
import submitit

from sweepgrad.driver import gpus, head_start
from sweepgrad.driver.head_start import Standby
from sweepgrad.driver.placement import NewJob
from sweepgrad.driver.slurm import Slurm
from sweepgrad.errors import BadInput
from sweepgrad.folder.files import tail, write_json
from sweepgrad.folder.plan import Plan
from sweepgrad.jobs.job import Job
from sweepgrad.jobs.supervisor import supervise
from sweepgrad.sandbox import support
from sweepgrad.spec import environment, values
from sweepgrad.spec.launchers import LocalKeys, SlurmKeys
from sweepgrad.spec.request import Request

MOST_RANKS = 256
NO_TIME_LIMIT_MIN = 10**7
STOP_WAIT_S, PAUSE_S = 15, 0.05  # for the jobs to end, and between signals to them
CRASH_LINES = 4  # of submitit's own log


class Local:
    """A Placement."""

    poll_seconds = 0.0

    def __init__(self, keys: LocalKeys) -> None:
        self.keys = keys
        self._slurm = Slurm(SlurmKeys())  # for the jobs that an earlier driver left in the folder
        self.submitted: dict[str, submitit.Job[None] | Standby] = {}
        self._submitting = threading.Lock()
        self._idle: Job | None = None  # one that has ended, and whose process waits for another
        self._left: set[str] = set()  # jobs that must no longer be started

    def check(self, request: Request, warn: Callable[[str], None]) -> None:
        if request.options.detach:
            raise BadInput(
                "detach=true needs hydra/launcher=slurm: a local sweep ends with its driver. Use tmux or nohup."
            )
        largest = max((cell.world_size for cell in request.cells if not cell.impossible()), default=1)
        if largest > MOST_RANKS:
            raise values.refuse(
                "world_size", largest, f"one machine takes {MOST_RANKS} ranks at most. Use hydra/launcher=slurm."
            )
        if any(cell.needs_protection for cell in request.cells) and not request.options.dry_run:
            support.require_protection()
        if any(cell.device == "cuda" for cell in request.cells) and not gpus.count():
            raise values.refuse(
                "device",
                "cuda",
                "torch has no GPU on this machine, and `sweepgrad doctor` says why. "
                "Use device=cpu, or hydra/launcher=slurm.",
            )

    def group(self, plan: Plan, cells: list[str], new_job: NewJob) -> list[Job]:
        job = new_job(cells, self.keys.cpus_per_task)
        # submitit overwrites the first of these, and _starting_a_job the second.
        variables = environment.read("CUDA_VISIBLE_DEVICES", "PYTHONSAFEPATH")
        job.local = {"pid": os.getpid(), "started": psutil.Process().create_time(), "environment": variables}
        job.local["cells_at_once"] = self.keys.cells_at_once
        job.waits_for_another = all(plan.entries[cell].brief and plan.entries[cell].settings.script for cell in cells)
        return [job]

    def describe(self, plan: Plan, jobs: list[Job]) -> str:
        sizes = Counter(plan.entries[cell].settings.world_size for job in jobs for cell in job.cells)
        return "\n".join(
            f"World size {size}, on this machine: {values.counted(n, 'cell')}" for size, n in sizes.items()
        )

    def submit(self, plan: Plan, jobs: list[Job]) -> None:
        for job in jobs:
            job.save()
            self._start(job)

    def _start(self, job: Job) -> None:
        idle, self._idle = self._idle, None
        if idle and not self.submitted[idle.name].done():
            self.submitted[job.name] = self.submitted[idle.name]
            return write_json(idle.successor_file, {"folder": job.folder, "name": job.name}, durable=False)
        with self._submitting:
            if standby := head_start.take(job.threads, job.variables):
                self.submitted[job.name] = standby
                return standby.run(job.folder, job.name)
        executor = submitit.LocalExecutor(job.store.submitit)
        executor.update_parameters(timeout_min=NO_TIME_LIMIT_MIN, stderr_to_stdout=True)

        def submit() -> None:
            with self._submitting:
                if job.name not in self._left:
                    self.submitted[job.name] = executor.submit(supervise, job.folder, job.name)

        # Ctrl-C may still arrive through another thread. It interrupts only the main one, which then calls `leave`.
        with _starting_a_job({"OMP_NUM_THREADS": str(job.threads)} | job.variables), ThreadPoolExecutor(1) as thread:
            thread.submit(submit).result()

    def _goes_on(self, job: Job) -> bool:
        """If it died while it ran several cells, none of them is to blame yet. It starts again, and runs each alone."""
        if job.waits_for_another and job.state().get("state") == "ended":
            self._idle = job
            return False
        if not self.submitted[job.name].done():
            return True
        state, running = job.state(), {heartbeat["cell"] for heartbeat in job.heartbeats()}
        alone = set(state.get("alone", ()))
        if state.get("state") != "running" or state.get("cancelled") or len(running) < 2 or running <= alone:
            return False
        job.start_again(alone=sorted(alone | running))
        self._start(job)
        return True

    def active(self, jobs: Sequence[Job]) -> dict[str, str]:
        own = {job.name: "running" for job in jobs if job.local and self._goes_on(job)}
        return own | self._slurm.active([job for job in jobs if job.slurm])

    def ended_well(self, job: Job) -> bool:
        return bool(job.slurm) and self._slurm.ended_well(job)

    def crash(self, job: Job) -> str | None:
        if job.slurm or job.state().get("state") == "interrupted":
            return None
        submitted = self.submitted[job.name]
        return "" if isinstance(submitted, Standby) else tail(submitted.paths.stdout, CRASH_LINES)

    def close(self) -> None:
        if self._idle:
            self.leave([])

    def leave(self, jobs: Sequence[Job]) -> str:
        with self._submitting:  # Each job is now either in `submitted`, or never will be.
            self._left.update(job.name for job in jobs)
        deadline = time.monotonic() + STOP_WAIT_S
        # Again and again, because submitit ignores SIGTERM until the supervisor has started.
        while (running := [job for job in self.submitted.values() if not job.done()]) and time.monotonic() < deadline:
            for job in running:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(int(job.job_id), signal.SIGTERM)  # our own child, not yet reaped; it passes the signal on
            time.sleep(PAUSE_S)
        return f"Stopped. Finished cells are kept. {jobs[0].store.how_to_go_on()}" if jobs else "Stopped."


@contextlib.contextmanager
def _starting_a_job(variables: dict[str, str]) -> Iterator[None]:
    """With SIGINT blocked, Ctrl-C reaches only the driver, which then ends the job in good order.

    With PYTHONSAFEPATH, a file such as statistics.py in the working directory is not imported in place of Python's own.
    """
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        with environment.changed(variables | {"PYTHONSAFEPATH": "1"}):
            yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
