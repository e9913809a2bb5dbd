"""Find out whether DDP, gradient accumulation, AMP and clipping changed your training, and why."""

from sweepgrad.task import Task
from sweepgrad.version import VERSION as __version__

__all__ = ["Task", "__version__"]
