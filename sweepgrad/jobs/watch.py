"""Which of a sweep's jobs are alive, and what became of those that are not."""

import socket
from collections.abc import Sequence

import psutil

from sweepgrad.folder.files import Json
from sweepgrad.folder.round import Activity
from sweepgrad.jobs import slurm
from sweepgrad.jobs.job import Job

CLOCK_ERROR_S = 2  # A start time is worked out from the time of booting, which moves when the clock is set.
HELD = "waits for a place in the queue"


def alive(pid: int, started: float) -> bool:
    """Ids are reused, so a process is its id and its start time."""
    try:
        process = psutil.Process(pid)
        return abs(process.create_time() - started) < CLOCK_ERROR_S and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def active(jobs: Sequence[Job]) -> dict[str, str]:
    """The jobs that run or wait, each with a word on which. Raises SlurmError if Slurm cannot be asked."""
    unfinished = [job for job in jobs if job.state().get("state") != "ended"]
    found = {job.name: "running" for job in unfinished if job.local and _local_is_active(job)}
    for name, entry in slurm.queued(unfinished).items():
        reason = f" ({entry.reason})" if entry.state == "PENDING" and entry.reason != "None" else ""
        found[name] = entry.state.lower() + reason
    return found


def held(jobs: Sequence[Job]) -> list[Job]:
    """Those that a driver will submit. One on another login node is taken to be alive."""

    def will_submit(driver: Json) -> bool:
        return driver["host"] != socket.gethostname() or alive(driver["pid"], driver["started"])

    return [job for job in jobs if job.held_by and will_submit(job.held_by) and not job.state().get("cancelled")]


def _local_is_active(job: Job) -> bool:
    assert job.local is not None
    state = job.state()
    process = state if "pid" in state else job.local  # Until its supervisor starts, it lives by its driver.
    return alive(process["pid"], process["started"])


def _before_its_ranks(job: Job) -> str:
    return "importing" if job.local and not job.state() else "starting"


def activity(jobs: Sequence[Job], states: dict[str, str]) -> dict[str, Activity]:
    """For each cell of an active job: what it is doing, or waiting for."""
    found: dict[str, Activity] = {}
    for job in jobs:
        if job.name in states:
            running = states[job.name] == "running"
            heartbeats = job.heartbeats() if running else []
            waiting = "queued" if heartbeats else _before_its_ranks(job) if running else states[job.name]
            found |= dict.fromkeys(job.cells, Activity(waiting))
            for heartbeat in heartbeats:
                if not heartbeat["cell"]:
                    continue
                steps = heartbeat["steps"] if heartbeat["step"] <= (heartbeat["steps"] or 0) else None
                count = f"{heartbeat['step']}/{steps}" if steps else f"update {heartbeat['step']}"
                progress = count if heartbeat["phase"] == "train" else heartbeat["phase"]
                found[heartbeat["cell"]] = Activity(
                    f"running {progress}", True, heartbeat["step"], steps, heartbeat.get("loss")
                )
    return found
