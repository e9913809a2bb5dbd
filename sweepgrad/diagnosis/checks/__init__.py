"""The questions that a verdict rests on. `equivalent` needs each to agree or not to apply."""

from collections.abc import Iterable
from typing import Protocol

from sweepgrad.diagnosis.answers import Answer, Difference
from sweepgrad.diagnosis.checks import (
    examples,
    gradient,
    metrics,
    parameters,
    precision,
    ranks,
    resume,
    schedule,
    splitting,
    state,
    step,
    update,
)
from sweepgrad.diagnosis.evidence import Evidence


class Check(Protocol):
    """A module with these two functions."""

    def differences(self, evidence: Evidence) -> Iterable[Difference]:
        """Any one makes the check differ. It is asked even if the evidence holds an obstacle."""

    def otherwise(self, evidence: Evidence) -> Answer:
        """With no difference: was its subject observed and compared?"""


CHECKS: dict[str, Check] = {
    "parameters": parameters,
    "examples": examples,
    "gradient": gradient,
    "splitting": splitting,
    "precision": precision,
    "step": step,
    "update": update,
    "ranks": ranks,
    "state": state,
    "schedule": schedule,
    "metrics": metrics,
    "resume": resume,
}
