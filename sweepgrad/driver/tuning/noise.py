"""What disturbs a timing, beyond what its own cell can see."""

import os
import statistics
from collections.abc import Iterable

import psutil

from sweepgrad.folder.files import Json

STRETCHES = 5  # that a cell's updates are cut into
LOOK_S = 0.2
OTHER_PROGRAMS = "other programs used"


def drift(history: Iterable[Json]) -> float:
    """A relative standard error. `speed_error` takes updates to be independent, but slow ones come many in a row."""
    seconds = [row["step_seconds"] for row in history if row.get("samples_per_second")]
    if not (length := len(seconds) // STRETCHES):
        return 0.0
    means = [statistics.fmean(seconds[part * length :][:length]) for part in range(STRETCHES)]
    return statistics.stdev(means) / statistics.fmean(means) / STRETCHES**0.5


def busy_cores() -> float:
    """Of those that ranks may run on. It is asked between stages, when none of that load is the search's."""
    own = os.sched_getaffinity(0)
    return sum(load for core, load in enumerate(psutil.cpu_percent(LOOK_S, percpu=True)) if core in own) / 100


def crowding(busy: float, threads: int) -> str | None:
    """A caveat, if other programs left a layout half a core less than it could have used."""
    cores = len(os.sched_getaffinity(0))
    if cores - busy > min(threads, cores) - 0.5:
        return None
    return f"{OTHER_PROGRAMS} about {busy:.1f} of {cores} cores"
