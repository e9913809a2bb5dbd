"""What disturbs a timing, beyond what its own cell can see."""

import os
import statistics
from collections.abc import Iterable
from dataclasses import dataclass, replace

import psutil

from sweepgrad.folder import older
from sweepgrad.folder.files import Json
from sweepgrad.report.speed import with_loading
from sweepgrad.results import CellResult

STRETCHES = 5  # that a cell's updates are cut into
LOOK_S = 0.2  # for which the cores' load is watched
HARMLESS_LOAD = 0.5  # cores that other programs may take from a layout
PARTS = ("data", "compute", "communication", "optimizer")
TIMINGS = ("samples_per_second", "loading_samples_per_second", *(f"{part}_seconds" for part in PARTS))
OF_A_MEDIAN = 1.25  # its standard error, over a mean's


@dataclass(frozen=True)
class Contention:
    """Who else wanted the cores or GPUs that a cell was timed on. Each is a phrase with its figures, or None."""

    own_ranks: str | None = None  # as in "4 ranks shared 2 cores"
    other_programs: str | None = None  # from `crowding`


def ranks_shared(record: Json) -> str | None:
    return record["ranks_shared"] if "ranks_shared" in record else older.ranks_shared(record)


def drift(history: Iterable[Json]) -> float:
    """A relative standard error. `speed_error` takes updates to be independent, but slow ones come many in a row."""
    seconds = [row["step_seconds"] for row in history if row.get("samples_per_second")]
    if not (length := len(seconds) // STRETCHES):
        return 0.0
    means = [statistics.fmean(seconds[part * length :][:length]) for part in range(STRETCHES)]
    return statistics.stdev(means) / statistics.fmean(means) / STRETCHES**0.5


def typical(cell: CellResult, again: list[CellResult]) -> CellResult:
    """The cell with the timings of its median run, and the error that the runs' spread gives."""
    runs = sorted((run for run in [cell, *again] if run.samples_per_second), key=with_loading)
    if len(runs) < 2:
        return cell
    median = runs[len(runs) // 2]
    spread = statistics.stdev(map(with_loading, runs)) / with_loading(median)
    spread = max(spread, statistics.median(run.speed_error or 0.0 for run in runs))  # A few runs can agree by chance.
    own = {name: getattr(median, name) for name in TIMINGS}
    return replace(cell, speed_error=OF_A_MEDIAN * spread / len(runs) ** 0.5, **own)


def busy_cores() -> float:
    """Of those that ranks may run on. It is asked between stages, when none of that load is the search's."""
    own = os.sched_getaffinity(0)
    return sum(load for core, load in enumerate(psutil.cpu_percent(LOOK_S, percpu=True)) if core in own) / 100


def crowding(busy: float, threads: int) -> str | None:
    """A caveat, if other programs left a layout fewer cores than it could have used."""
    cores = len(os.sched_getaffinity(0))
    if cores - busy > min(threads, cores) - HARMLESS_LOAD:
        return None
    return f"other programs used about {busy:.1f} of {cores} cores"
