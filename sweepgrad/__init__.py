"""Find out whether DDP, gradient accumulation, AMP and clipping changed your training, and why."""

import importlib
import sys

from sweepgrad.spec.version import VERSION as __version__

TYPE_CHECKING = False  # Under `python -m`, importing typing here would find a typing.py in the working directory.

if TYPE_CHECKING:
    from sweepgrad.analysis.tuning import Candidate, Compiling, Tuning
    from sweepgrad.api import load, run, tune
    from sweepgrad.errors import BadInput
    from sweepgrad.results import Best, Cause, CellResult, Check, Failure, Line, Remark, Results, SeedGroup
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
    "Task",
    "Tuning",
    "__version__",
    "load",
    "run",
    "tune",
]
_HOMES = {"load": "api", "run": "api", "tune": "api", "BadInput": "errors", "Task": "task"}
_HOMES |= dict.fromkeys(("Candidate", "Compiling", "Tuning"), "folder.tuning")  # The rest are in results.py.


def __getattr__(name: str) -> object:
    """Each name is imported on first use, so that a task's file does not import Hydra and the driver with `Task`."""
    if name not in __all__:
        raise AttributeError(f"module 'sweepgrad' has no attribute {name!r}")
    if _HOMES.get(name) in ("api", "folder.tuning") and sys.platform == "win32":  # It cannot even read a folder.
        importlib.import_module("sweepgrad.errors").require_linux()
    return getattr(importlib.import_module(f"sweepgrad.{_HOMES.get(name, 'results')}"), name)


def __dir__() -> list[str]:
    return __all__
