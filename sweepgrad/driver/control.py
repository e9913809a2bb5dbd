"""Look at or stop a sweep that another process started, given only its folder."""

import os
import signal
import time
from collections.abc import Callable

from sweepgrad.folder.round import Activity
from sweepgrad.folder.store import Store
from sweepgrad.jobs import slurm, watch
from sweepgrad.jobs.job import load_jobs, other_homes

CANCEL_WAIT_S = 30


def activity(store: Store, warn: Callable[[str], None]) -> dict[str, Activity]:
    """What each cell that still has a job is doing."""
    jobs = load_jobs(store)
    try:
        states = watch.active(jobs)
    except slurm.SlurmError as error:
        warn(f"Slurm could not be asked which jobs still run: {error}.")
        states = {job.name: "unknown" for job in jobs if job.slurm}
    return watch.activity(jobs, states)


def cancel(store: Store, warn: Callable[[str], None]) -> list[str]:
    """Ends this sweep's jobs and no others, and names them. Raises SlurmError if Slurm cannot be asked."""
    store.plan()
    jobs = load_jobs(store)
    for home in other_homes(store):
        warn(f"This folder was moved or copied from {home}. Jobs that were submitted there are left alone.")
    local = [job for job in jobs if job.local and watch.active([job])]
    for job in local:
        job.set_state(cancelled=True)
        # A job that has not started yet will see that it was cancelled. Its driver may be the user's own program.
        if "pid" in (state := job.state()) and watch.alive(state["pid"], state["started"]):
            os.kill(state["pid"], signal.SIGTERM)
    ids = slurm.cancel([job for job in jobs if job.state().get("state") != "ended"])
    deadline = time.monotonic() + CANCEL_WAIT_S
    while (ids or local) and watch.active(jobs) and time.monotonic() < deadline:
        time.sleep(0.5)
    return [f"Slurm job {name}" for name in ids] + (["the local job"] if local else [])
