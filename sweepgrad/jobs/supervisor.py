"""The function that submitit runs: launch ranks round after round, until each of the job's cells has a record.

A failure ends its round and costs one cell. The next round gets new ranks. A Slurm job has one round at a time, and a
local one as many as the machine has room for.
"""

import atexit
import contextlib
import os
import time

import psutil
import submitit

from sweepgrad import report, tracking
from sweepgrad.analysis.reader import Reader
from sweepgrad.folder.files import Json, delete, read_json
from sweepgrad.folder.plan import Plan
from sweepgrad.folder.store import Store
from sweepgrad.jobs import preloading, slurm
from sweepgrad.jobs.blame import Blame
from sweepgrad.jobs.failures import Failure
from sweepgrad.jobs.job import Job, load_job
from sweepgrad.jobs.rounds import Rounds, ranks_of
from sweepgrad.jobs.side_by_side import SideBySide
from sweepgrad.jobs.signals import GRACE_S, Interrupted, Signals, Stale
from sweepgrad.sandbox import support
from sweepgrad.spec.cell import CHECKUP
from sweepgrad.spec.environment import set_variables

LOCAL_LOCK = "local-job"
PAUSE_S = 0.01  # between checks for the next job, or for a signal


def supervise(folder: str, name: str) -> None:
    job = load_job(Store(folder), name)
    assert job is not None
    if is_local := bool(job.local):
        _settle_in(job)
        job = preloading.run(job, _supervise)
    while job:
        job = _supervise(job)
    if is_local:  # Once submitit has written its result: to unload torch would keep the driver waiting.
        atexit.register(os._exit, 0)


def _successor(job: Job, signals: Signals) -> Job | None:
    """The next job that the driver hands to this process, which has torch imported already."""
    with contextlib.suppress(Interrupted):
        while job.state().get("state") == "ended":
            signals.check()
            if named := read_json(job.successor_file):
                return load_job(Store(named["folder"]), named["name"])
            time.sleep(PAUSE_S)
    return None


def _settle_in(job: Job) -> None:
    os.chdir(job.workdir)
    with open(job.log, "a") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    # A local job gets back the variables that were changed to start it.
    set_variables({"WANDB_SERVICE": None} | (job.local["environment"] if job.local else {}) | job.variables)


def _supervise(job: Job) -> Job | None:
    """Returns the next job for this process, if there is one."""
    signals = Signals(job)
    _settle_in(job)
    plan = job.store.plan()
    # Ranks inherit the lock, so a new job waits until all that is left of a killed one has gone.
    with job.store.lock(LOCAL_LOCK) if job.local else contextlib.nullcontext():
        try:
            _run(job, plan, signals)
        except Stale:
            raise
        except Interrupted:
            job.set_state(state="interrupted")
        if not plan.entries[job.cells[0]].brief:  # After a look, the next run still needs them.
            delete(job.store.spares)
    return _successor(job, signals) if job.waits_for_another else None


def _run(job: Job, plan: Plan, signals: Signals) -> None:
    job.set_state(state="running", pid=os.getpid(), started=psutil.Process().create_time())
    if job.local and job.state().get("cancelled"):  # before there was a process to signal
        raise Interrupted
    if plan.entries[job.cells[0]].settings.task == CHECKUP:
        job.set_state(protection=support.survey())
    for stale in job.rounds():
        stale.discard()
    with tracking.publishing(job.store, job.cells, has_a_driver=bool(job.local)):
        if job.local:
            SideBySide(job, plan, signals).run()
        else:
            _run_in_turn(job, plan, signals)
        job.set_state(state="judging")
    if job.slurm:  # There may be no driver.
        report.write_files(Reader(job.store))
    job.set_state(state="ended")


def _run_in_turn(job: Job, plan: Plan, signals: Signals) -> None:
    rounds, blame = Rounds(job, plan, signals), Blame(job, plan)
    for cell in job.pending():  # It may have begun in a local job.
        job.store.cell(cell).forget_neighbours()
    while pending := job.pending():
        signals.check()
        if rounds.must_requeue:
            _requeue(job, signals, rounds.provenance)
            continue
        ranks = [ranks_of(cell, plan.entries[cell]) for cell in pending]
        cells = [cell for cell, own in zip(pending, ranks, strict=True) if own == ranks[0]]
        if failure := (outcome := rounds.run(cells)).failure:
            blame.record(failure, cells, outcome.provenance)


def _requeue(job: Job, signals: Signals, provenance: Json) -> None:
    """The time limit is near, and the running cell has saved itself."""
    assert job.slurm is not None
    requeues = job.state().get("requeues", 0)
    if requeues >= job.slurm["max_num_timeout"]:
        exception = (
            f"The job reached its time limit {requeues + 1} times. Run the same command again to go on, "
            "or raise hydra.launcher.timeout_min."
        )
        for cell in job.pending():
            Failure(cell, None, exception).record(job.store, cell, job.log, provenance)
        return
    job.set_state(requeues=requeues + 1, state="interrupted")
    slurm.run("scontrol", "requeue", submitit.JobEnvironment().job_id)
    deadline = time.monotonic() + GRACE_S
    while signals.terminated_at is None and time.monotonic() < deadline:  # To exit first could count as finishing.
        time.sleep(PAUSE_S)
    raise Interrupted
