"""What the driver asks of the place where its jobs run. local.py and slurm.py are the two answers."""

from collections.abc import Callable, Sequence
from typing import Protocol

from sweepgrad.folder.plan import Plan
from sweepgrad.jobs.job import Job
from sweepgrad.spec.request import Request

NewJob = Callable[[list[str], int], Job]  # (cell ids, threads for each rank)


class Placement(Protocol):
    poll_seconds: float

    def check(self, request: Request, warn: Callable[[str], None]) -> None:
        """Raises BadInput for what cannot run there."""

    def group(self, plan: Plan, cells: list[str], new_job: NewJob) -> list[Job]:
        """Shares the cells out among jobs. Nothing is submitted yet."""

    def describe(self, plan: Plan, jobs: list[Job]) -> str:
        """For a dry run."""

    def submit(self, plan: Plan, jobs: list[Job]) -> None:
        """Raises BadInput with none of them left queued. One that must wait its turn is `held_by` this driver."""

    def active(self, jobs: Sequence[Job]) -> dict[str, str]:
        """The jobs that still run or wait, by name, each with a word on which. It submits held ones as it can."""

    def ended_well(self, job: Job) -> bool:
        """By the scheduler's word, for a job whose own files may not have arrived."""

    def crash(self, job: Job) -> str | None:
        """The last output of a job that ended with cells left; None if someone stopped it on purpose."""

    def leave(self, jobs: Sequence[Job]) -> str:
        """The driver is going before the jobs have ended. Returns what to tell the user."""

    def close(self) -> None:
        """No further job will come."""
