"""What a job is told from outside: to end, or that its time is nearly up."""

import signal
import time

from sweepgrad.jobs.job import Job
from sweepgrad.jobs.watch import alive

GRACE_S = 20  # the time that preempted ranks get for a checkpoint


class Interrupted(Exception):
    """The job must end, and it is no cell's fault."""


class Stale(Interrupted):
    """The job must start again, because a run cannot use the libraries as they were imported ahead of it."""

    def __init__(self, library: str, why: str, variables: dict[str, str | None]) -> None:
        super().__init__(library, why, variables)
        self.library, self.why, self.variables = library, why, variables


class Signals:
    def __init__(self, job: Job) -> None:
        self.job = job
        self.terminated_at: float | None = None
        self.out_of_time = False
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "terminated_at", self.terminated_at or time.monotonic()))
        signal.signal(signal.SIGUSR2, lambda *_: setattr(self, "out_of_time", True))

    def check(self, grace: float = 0) -> None:
        """Raises Interrupted. A local job also ends with its driver."""
        if self.terminated_at is not None and time.monotonic() - self.terminated_at >= grace:
            raise Interrupted
        if self.job.local and not alive(self.job.local["pid"], self.job.local["started"]):
            raise Interrupted
