"""What the ledgers show, in one form for tasks and scripts. of_task.py and of_script.py build it."""

from sweepgrad.diagnosis.evidence.bundle import Course, Evidence

__all__ = ["Course", "Evidence"]
