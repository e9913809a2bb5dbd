"""Run a local job in a fork that has imported its script's libraries, and keep this process free of them.

An import cannot be undone. So if a run turns out to need another one, a new fork takes the job up.
"""

import os
import signal
from collections.abc import Callable
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection, wait

from sweepgrad.jobs.forked import import_torch
from sweepgrad.jobs.job import Job
from sweepgrad.jobs.lane import Lane
from sweepgrad.jobs.signals import Stale
from sweepgrad.sandbox.preload import order as orders
from sweepgrad.sandbox.preload.order import Order
from sweepgrad.spec.cell import Cell

MOST_FORKS = 3  # Each costs an import. After these, every run imports for itself.
PAUSE_S = 0.2  # between checks on whether the fork has died
LOADED, DONE = "loaded", "done"  # what the fork says

Supervise = Callable[[Job], Job | None]  # runs a job, and gives the next for the same process


@dataclass(frozen=True)
class Again:
    job: Job
    order: Order | None


def run(job: Job, supervise: Supervise) -> Job | None:
    """Returns the job that this process must run itself, if one is left."""
    order = _order_for(job)
    for _ in range(MOST_FORKS):
        if order is None:
            break
        import_torch(job.threads, script=True)
        if (again := _in_a_fork(job, order, supervise)) is None:
            return None
        job, order = again.job, again.order
    return job


def _order_for(job: Job) -> Order | None:
    if job.two_commands:
        return orders.for_cells(list(map(Cell.restore, job.two_commands)), together=True)
    entries = job.store.plan().entries
    return orders.for_cells([entries[cell].settings for cell in job.cells])


def _in_a_fork(job: Job, order: Order, supervise: Supervise) -> Again | None:
    lane = Lane(lambda parent: _load_and_supervise(job, order, supervise, parent))
    handler = signal.signal(signal.SIGTERM, lambda number, _: os.kill(lane.pid, number))
    try:
        last = first = _next_message(lane)
        if first == LOADED:
            last = _next_message(lane)
    finally:
        signal.signal(signal.SIGTERM, handler)
        lane.close()
    if first is None:  # An import has killed it.
        return Again(job, None)
    if last is None:  # To the driver, the job has died.
        os._exit(1)
    return last if isinstance(last, Again) else None


def _next_message(lane: Lane) -> object:
    while not lane.has_news():
        wait([lane.connection], PAUSE_S)
    return lane.receive()


def _load_and_supervise(job: Job, order: Order, supervise: Supervise, parent: Connection) -> Again | str:
    from sweepgrad.sandbox.preload import recording

    expected = _order_for(job)
    try:
        recording.load(order)
    except recording.Refused as refused:
        print(f"Each run imports {refused.library} for itself: its import {refused.why}.", flush=True)
        return Again(job, order.without(refused.library))
    parent.send(LOADED)
    try:
        while successor := supervise(job):
            job, own = successor, _order_for(successor)
            if not (own and expected and (own.imports, own.stand_in) == (expected.imports, expected.stand_in)):
                return Again(job, own)
    except Stale as stale:
        print(f"A run cannot use the import of {stale.library} that was made ahead of it: {stale.why}.", flush=True)
        return Again(job, _mended(order, stale))
    return DONE


def _mended(order: Order, stale: Stale) -> Order | None:
    """With the variables that the run had. If one has been mended before, runs or statements disagree on it."""
    if stale.variables and not stale.variables.keys() & order.learnt:
        return replace(
            order, variables={**order.variables, **stale.variables}, learnt={*order.learnt, *stale.variables}
        )
    return order.without(stale.library)
