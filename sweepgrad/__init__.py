"""Find out whether DDP, gradient accumulation, AMP and clipping changed your training, and why."""

from sweepgrad.spec.version import VERSION as __version__
from sweepgrad.task import Task

__all__ = ["Task", "__version__"]
