"""status, cancel, report and sync. Each needs only the sweep's folder, and returns an exit status."""

import os
import signal
import time

from sweepgrad import tracking
from sweepgrad.folder.reader import Results
from sweepgrad.folder.store import Store
from sweepgrad.jobs import slurm, watch
from sweepgrad.jobs.job import load_jobs, other_homes
from sweepgrad.report import terminal, write_files


def status(folder: str) -> int:
    results = Results(Store(folder))
    jobs = load_jobs(results.store)
    try:
        states = watch.active(jobs)
    except slurm.SlurmError as error:
        terminal.warn(f"Slurm could not be asked which jobs still run: {error}.")
        states = {job.name: "unknown" for job in jobs if job.slurm}
    activity = watch.activity(jobs, states)
    terminal.print_results(results.store, results.document(), activity, tracking.links(results.store, results.plan))
    return 0


def cancel(folder: str) -> int:
    store = Store(folder)
    store.plan()
    jobs = load_jobs(store)
    for home in other_homes(store):
        terminal.warn(f"This folder was moved or copied from {home}. Jobs that were submitted there are left alone.")
    local = [job for job in jobs if job.local and watch.active([job])]
    for job in local:
        job.set_state(cancelled=True)
        state = job.state()
        process = state if "pid" in state else job.local or {}
        if watch.alive(process["pid"], process["started"]):
            os.kill(process["pid"], signal.SIGTERM)
    try:
        ids = slurm.cancel([job for job in jobs if job.state().get("state") != "ended"])
        deadline = time.monotonic() + 30
        while (ids or local) and watch.active(jobs) and time.monotonic() < deadline:
            time.sleep(0.5)
    except slurm.SlurmError as error:
        terminal.warn(f"The jobs could not be cancelled: {error}.")
        return 1
    ended = [f"Slurm job {name}" for name in ids] + ["the local job"] * bool(local)
    terminal.say(
        f"Cancelled {', '.join(ended)}. Finished cells are kept."
        if ended
        else "This sweep has no job that runs or waits."
    )
    return 0


def report(folder: str) -> int:
    results = Results(Store(folder))
    write_files(results)
    terminal.say(f"{results.store.report_file}\n{results.store.summary_file}")
    return 0


def sync(folder: str, project: str | None = None, entity: str | None = None) -> int:
    return tracking.sync(Store(folder), project, entity, terminal.say)
