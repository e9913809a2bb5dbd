"""Find out whether DDP, gradient accumulation, AMP and clipping changed your training, and why."""

import importlib
import sys

from sweepgrad.spec.version import VERSION as __version__

TYPE_CHECKING = False  # Under `python -m`, importing typing here would find a typing.py in the working directory.

if TYPE_CHECKING:
    from sweepgrad.analysis.tuning import Candidate, Compiling
    from sweepgrad.api import load, run, tune
    from sweepgrad.errors import BadInput
    from sweepgrad.report.public import Results, Tuning
    from sweepgrad.results import Best, Cause, CellResult, Check, Failure, Line, Remark, SeedGroup, SideBySide
    from sweepgrad.task import Task

__all__ = [
    "BadInput",
    "Best",
    "Candidate",
    "Cause",
    "CellResult",
    "Check",
    "Compiling",
    "Failure",
    "Line",
    "Remark",
    "Results",
    "SeedGroup",
    "SideBySide",
    "Task",
    "Tuning",
    "__version__",
    "load",
    "run",
    "tune",
]
_NAMES_BY_MODULE = {
    "analysis.tuning": ("Candidate", "Compiling"),
    "api": ("load", "run", "tune"),
    "errors": ("BadInput",),
    "report.public": ("Results", "Tuning"),
    "results": ("Best", "Cause", "CellResult", "Check", "Failure", "Line", "Remark", "SeedGroup", "SideBySide"),
    "task": ("Task",),
}
_NEED_FCNTL = ("analysis.tuning", "api", "report.public")  # These read a sweep's folder, which Windows cannot lock.


def __getattr__(name: str) -> object:
    """Each name is imported on first use, so that a task's file does not import Hydra and the driver with `Task`."""
    module = next((module for module, names in _NAMES_BY_MODULE.items() if name in names), None)
    if module is None:
        raise AttributeError(f"module 'sweepgrad' has no attribute {name!r}")
    if module in _NEED_FCNTL and sys.platform == "win32":
        importlib.import_module("sweepgrad.errors").require_linux()
    return getattr(importlib.import_module(f"sweepgrad.{module}"), name)


def __dir__() -> list[str]:
    return __all__
