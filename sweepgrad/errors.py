"""The two kinds of mistake that a user can mend."""

import re
import sys

# As torch, CUDA, cuBLAS and C++ say it. On a MIG device, torch's allocator fails on an assertion instead.
OUT_OF_MEMORY = re.compile(
    r"out ?of[ _]?memory|can't allocate memory|not enough memory|^MemoryError|ALLOC_FAILED|bad_alloc"
    r"|NVML_SUCCESS == r INTERNAL ASSERT FAILED",
    re.IGNORECASE,
)


class BadInput(ValueError):
    """A sweep cannot run as it was asked for. The command line shows this without a traceback, and exits with 2."""


class TaskError(Exception):
    """The task or script is wrong in every layout, so the cells that share it need not be tried."""


def require_linux() -> None:
    """Ranks are forked, and ended through Linux's own calls."""
    if sys.platform != "linux":
        name, way = ("Windows", "WSL 2") if sys.platform == "win32" else ("this system", "a Linux container")
        raise BadInput(f"Sweeps run on Linux only, and not on {name} ({sys.platform}). Use {way}, or a Linux machine.")
