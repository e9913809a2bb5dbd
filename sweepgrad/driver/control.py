"""Look at or stop a sweep that another process started, given only its folder."""

import contextlib
import os
import signal
import time
from collections.abc import Callable

from sweepgrad.folder import history
from sweepgrad.folder.round import Activity, Standing
from sweepgrad.folder.store import Store
from sweepgrad.jobs import slurm, watch
from sweepgrad.jobs.job import load_jobs, other_homes
from sweepgrad.spec.values import counted

CANCEL_WAIT_S = 30


def at_work(store: Store) -> Store:
    """The folder of a search's brief timings, if it has got no further or is taking more of them. Else `store`."""
    timings = Store(store.timings)
    if timings.plan_file.exists() and (not store.plan_file.exists() or activity(timings, lambda _: None)):
        return timings
    return store


def activity(store: Store, warn: Callable[[str], None]) -> dict[str, Activity]:
    """What each cell that still has a job is doing."""
    jobs = load_jobs(store)
    try:
        states = watch.active(jobs)
    except slurm.SlurmError as error:
        warn(f"Slurm could not be asked which jobs still run: {error}.")
        states = {job.name: "unknown" for job in jobs if job.slurm}
    return watch.activity(jobs, {job.name: watch.HELD for job in watch.held(jobs)} | states)


def standing(store: Store, doing: dict[str, Activity]) -> dict[str, Standing]:
    """How far each cell has come."""
    plan, found = store.plan(), {}
    jobs = sorted((job for job in load_jobs(store) if job.slurm_id), key=lambda job: job.submitted_at)
    known: dict[str, slurm.Queued] = {}
    with contextlib.suppress(slurm.SlurmError):  # `activity` has said so.
        known = slurm.queued(jobs, states="all")
    latest = {cell: job for job in jobs for cell in job.cells}
    for cell in plan.all_cells:
        row, steps, job = history.last_row(store.cell(cell).history_file), None, ""
        if (now := doing.get(cell)) and now.running:  # An audit's history is written only at its end.
            settings = plan.entries[cell].settings
            row, steps = {"loss": now.loss} if settings.script and not settings.is_plain else row, now.steps
            row["step"] = max(row.get("step", 0), now.step)
        if own := latest.get(cell):
            state = known[own.name].state if own.name in known else "unknown" if now else "gone"
            job = f"{own.slurm_id} {state}"
        found[cell] = Standing(row.get("step"), steps, row.get("loss"), job)
    return found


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
    for job in (held := watch.held(jobs)):
        job.set_state(cancelled=True)
    ids = slurm.cancel([job for job in jobs if job.state().get("state") != "ended"])
    deadline = time.monotonic() + CANCEL_WAIT_S
    while (ids or local) and watch.active(jobs) and time.monotonic() < deadline:
        time.sleep(0.5)
    others = ["the local job"] * bool(local) + [f"{counted(len(held), 'job')} not yet submitted"] * bool(held)
    return [*(f"Slurm job {name}" for name in ids), *others]
