"""Run a sweep on this machine.

submitit's local executor has no queue, and each of its tasks would import torch anew. So the sweep is one submitit
job, whose supervisor imports torch once and then forks each world size's ranks in turn.
"""

from __future__ import annotations

import contextlib
import ctypes
import importlib.util
import os
import re
import signal
import time
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sweepgrad.errors import BadInput
from sweepgrad.folder.files import tail
from sweepgrad.spec import values

from .launcher import SweepLauncher

if TYPE_CHECKING:
    from sweepgrad.driver.sweep import Options
    from sweepgrad.folder.plan import Plan
    from sweepgrad.folder.store import Store
    from sweepgrad.jobs.job import Job
    from sweepgrad.spec.cell import Cell

MOST_RANKS = 256
NO_TIME_LIMIT_MIN = 10**7


class LocalLauncher(SweepLauncher):
    poll_seconds = 0.0

    def __init__(self, **config: Any) -> None:
        if unknown := [key for key in config if key != "cpus_per_task"]:
            raise BadInput(f"hydra.launcher.{unknown[0]} is not a key of the local launcher. Add hydra/launcher=slurm.")
        self.threads = values.integer(1, 1024)("hydra.launcher.cpus_per_task", config["cpus_per_task"])
        self.submitted: dict[str, Any] = {}

    def check(self, cells: Sequence[Cell], store: Store, options: Options) -> None:
        if options.detach:
            raise BadInput(
                "detach=true needs hydra/launcher=slurm: a local sweep ends with its driver. Use tmux or nohup."
            )
        largest = max((cell.world_size for cell in cells if not cell.impossible()), default=1)
        if largest > MOST_RANKS:
            raise values.refuse(
                "world_size", largest, f"one machine takes {MOST_RANKS} ranks at most. Use hydra/launcher=slurm."
            )
        if any(cell.device == "cuda" for cell in cells) and not _has_gpu():
            raise values.refuse(
                "device", "cuda", "torch has no GPU on this machine. Use device=cpu, or hydra/launcher=slurm."
            )

    def group(self, plan: Plan, cells: list[str], new_job: Callable[..., Job]) -> list[Job]:
        import psutil

        job = new_job(cells, self.threads)
        driver = {"pid": os.getpid(), "started": psutil.Process().create_time()}
        job.local = driver | {"visible_gpus": os.environ.get("CUDA_VISIBLE_DEVICES")}
        return [job]

    def describe(self, plan: Plan, jobs: list[Job]) -> str:
        sizes = Counter(plan.entries[cell].settings["world_size"] for job in jobs for cell in job.cells)
        return "\n".join(
            f"World size {size}, on this machine: {count} cell{'s' * (count > 1)}" for size, count in sizes.items()
        )

    def submit(self, plan: Plan, jobs: list[Job]) -> None:
        import submitit

        from sweepgrad.jobs.supervisor import supervise

        for job in jobs:
            job.save()
            executor = submitit.LocalExecutor(job.store.submitit)
            executor.update_parameters(timeout_min=NO_TIME_LIMIT_MIN, stderr_to_stdout=True)
            # The job inherits this, so Ctrl-C reaches only the driver, which then ends the job in good order.
            handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
            try:
                self.submitted[job.name] = executor.submit(supervise, job.folder, job.name)
            finally:
                signal.signal(signal.SIGINT, handler)

    def active(self, jobs: Sequence[Job]) -> dict[str, str]:
        from sweepgrad.jobs import watch

        own = {job.name: "running" for job in jobs if job.local and not self.submitted[job.name].done()}
        return own | watch.active([job for job in jobs if job.slurm])

    def crash(self, job: Job) -> str | None:
        stopped = job.slurm or job.state().get("state") == "interrupted"
        return None if stopped else tail(self.submitted[job.name].paths.stdout, 4)

    def leave(self, jobs: Sequence[Job]) -> str:
        deadline = time.monotonic() + 15
        running = [job for job in self.submitted.values() if not job.done()]
        for job in running:
            with contextlib.suppress(ProcessLookupError):
                os.kill(int(job.job_id), signal.SIGTERM)  # our own child, not yet reaped; it passes the signal on
        while not all(job.done() for job in running) and time.monotonic() < deadline:
            time.sleep(0.05)
        folder = f" with hydra.sweep.dir={jobs[0].folder}" if jobs else ""
        return f"Stopped. Finished cells are kept: run the same command{folder} to go on."


def _has_gpu() -> bool:
    """Asks the CUDA driver, because importing torch takes seconds."""
    spec = importlib.util.find_spec("torch")
    build = Path(str(spec and spec.origin)).with_name("version.py").read_text()
    if re.search(r"^hip\b.*= *['\"]", build, re.MULTILINE):
        return os.path.exists("/dev/kfd")
    if re.search(r"^cuda\b.*= *None", build, re.MULTILINE):
        return False
    try:
        cuda, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
    except OSError:
        return False
    return cuda.cuInit(0) == 0 and cuda.cuDeviceGetCount(ctypes.byref(count)) == 0 and count.value > 0
