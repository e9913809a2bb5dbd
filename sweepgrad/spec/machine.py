"""The cores and memory that this process may use. In a container, its cgroup gives it less than the machine has."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

PROC, CGROUPS = Path("/proc"), Path("/sys/fs/cgroup")
MEMORY_FILES = (  # a limit, what counts against it, and the prefix in memory.stat: in cgroup v2, and in v1
    ("memory.max", "memory.current", ""),
    ("memory.high", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)
_lane: int | None = None  # the process that forked this rank, in a local job


def become_a_lane() -> None:
    global _lane
    _lane = os.getpid()


def cores() -> int:
    found = [len(os.sched_getaffinity(0))]
    for group in _cgroups("cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with contextlib.suppress(OSError, ValueError):  # No limit is written as "max", or as -1.
                quota, period = (int(word) for name in names for word in (group / name).read_text().split())
                if quota > 0:
                    found.append(max(1, quota // period))
    return min(found)


def free_memory() -> int:
    """In bytes. Cached files count as free."""
    found = [psutil.virtual_memory().available]
    for group in _cgroups("memory"):
        for limit, used, prefix in MEMORY_FILES:
            with contextlib.suppress(OSError, ValueError):
                left = int((group / limit).read_text()) - int((group / used).read_text())
                if left < min(found):
                    figures = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))
                    cached = sum(int(figures.get(f"{prefix}{kind}_file", 0)) for kind in ("active", "inactive"))
                    found.append(max(0, left + cached))
    return min(found)


def free_memory_if_alone() -> int:
    """With what other cells have taken, since a cell must not check less because of them.

    If it then takes more than is free, the supervisor stops a cell and runs that again alone.
    """
    taken = 0
    if _lane and (supervisor := (own := psutil.Process(_lane)).parent()):
        for other in supervisor.children():
            with contextlib.suppress(psutil.Error):
                if other != own and other.cmdline() == own.cmdline():
                    taken += sum(map(_private_memory, other.children(recursive=True)))
    return free_memory() + taken


def memory_under(pid: int) -> int:
    """What this process and its descendants hold for themselves."""
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(pid)
        return sum(map(_private_memory, [process, *process.children(recursive=True)]))
    return 0


def _private_memory(process: psutil.Process) -> int:
    with contextlib.suppress(psutil.Error):
        return int(process.memory_full_info().uss)
    return 0


def refuses_allocations() -> bool:
    """Whether one process's memory can make another's malloc fail. By default Linux kills a process instead."""
    with contextlib.suppress(OSError):
        return (PROC / "sys/vm/overcommit_memory").read_text().strip() == "2"
    return False


def take_turns() -> None:
    """For ranks that leave no core free, and what runs beside them. Threads started later inherit it.

    By default a thread that wakes takes the core from the one that is running, and gloo wakes several for each
    message. Under the batch policy they wait their turn, which makes small collectives much cheaper.
    """
    with contextlib.suppress(AttributeError, OSError):
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def _cgroups(controller: str) -> Iterator[Path]:
    """This process's and those above it, since a limit on any of them holds."""
    with contextlib.suppress(OSError):
        for line in (PROC / "self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                root, own = CGROUPS / controller if controllers else CGROUPS, Path(path.lstrip("/"))
                yield from (root / group for group in (own, *own.parents))
