"""A cell's history, thinned to what a plot can show. Every spike, dip and gap keeps a point."""

import contextlib
import functools
import json
import math
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from sweepgrad.folder.files import Json, read_json, write_text
from sweepgrad.folder.store import CellFolder
from sweepgrad.report.page import series, thinning
from sweepgrad.report.page.series import Table
from sweepgrad.spec.version import VERSION

FORM = 2  # of curves.json. One of another form is made again.
PAGE_POINTS = 60_000  # of one metric, over all cells
FEWEST, MOST = 14, 600  # points of one curve
EVALUATIONS = 200  # A curve that is logged now and then is kept whole up to this length, however large the sweep.
HELD = 3  # histories in memory: a cell's, its reference's and its baseline's

Thinned = tuple[np.ndarray, np.ndarray]  # rows of a table, and a value for each


def allowance(cells: int) -> int:
    return max(FEWEST, min(MOST, PAGE_POINTS // max(1, cells)))


class Curves:
    """Parsing histories is most of a report's cost. Ask for the cells that share a reference one after another."""

    def __init__(self, points: int) -> None:
        self.points = points
        self._read = functools.lru_cache(maxsize=HELD)(series.read)

    def of(self, folder: CellFolder, against: Mapping[str, CellFolder]) -> Json | None:
        """Its curves, and under `minus` their differences from those of each cell in `against`.

        They are kept beside the history until one of those histories changes.
        """
        if not (stamp := _stamp(folder.history_file)):
            return None
        others = {role: other.history_file for role, other in against.items() if _stamp(other.history_file)}
        basis = [VERSION, FORM, self.points, stamp, {role: _stamp(path) for role, path in others.items()}]
        try:
            if (kept := read_json(folder.curves_file)) and kept.pop("basis", None) == basis:
                return kept
            theirs = {role: self._read(path) for role, path in others.items()}
            own = self._read(folder.history_file)
        except OSError:  # A history that is unreadable must not cost the sweep its report.
            return None
        found = thinned(own, self.points)
        found["minus"] = {role: self._difference(own, other) for role, other in theirs.items()}
        with contextlib.suppress(OSError):
            write_text(folder.curves_file, json.dumps(found | {"basis": basis}, separators=(",", ":")), durable=False)
        return found

    def _difference(self, own: Table, other: Table) -> Json:
        """Taken before either is thinned or rounded. `seen` is there only if equal examples make other pairs."""
        found = {"steps": thinned(series.difference(own, other, "steps"), self.points)}
        if not series.are_in_step(own, other):
            found["seen"] = thinned(series.difference(own, other, "seen"), self.points)
        return found


def thinned(table: Table, points: int) -> Json:
    """`steps` and `seen` are shared. A series is its values, and the places in `steps` that they belong to.

    One that has lost points is also under `means`, for smoothing. `unpaired` names those that no line may join.
    """
    lines: dict[str, Thinned] = {}
    means: dict[str, Thinned] = {}
    for name, column in table.series.items():
        if not len(column.values):
            continue
        is_occasional = name.startswith("eval/") or 2 * len(column.values) <= len(table.steps)
        most = max(points, EVALUATIONS) if is_occasional else points
        if not (is_occasional or column.has_unpaired) and (column.values == column.values[0]).all():
            ends = np.unique([0, len(column.values) - 1])  # Many columns are flat.
            lines[name] = column.rows[ends], column.values[ends]
            continue
        steps = table.steps[column.rows]
        kept = thinning.extremes(steps, column.values, most)
        lines[name] = column.rows[kept], column.values[kept]
        if len(column.values) > most:
            middles, found = thinning.means(steps, column.values, most // 2)
            means[name] = column.rows[middles], found
    is_used = np.zeros(len(table.steps), dtype=bool)
    for rows, _ in [*lines.values(), *means.values()]:
        is_used[rows] = True
    places = np.cumsum(is_used) - 1
    return {
        "steps": _whole(table.steps[is_used]),
        "seen": _whole(table.seen[is_used]),
        "series": {name: [_six_digits(values), places[rows].tolist()] for name, (rows, values) in lines.items()},
        "means": {name: [_six_digits(values), places[rows].tolist()] for name, (rows, values) in means.items()},
        "unpaired": [name for name in lines if table.series[name].has_unpaired],
    }


def rounded(value: float | None) -> float | None:
    return float(f"{value:.6g}") if isinstance(value, float) else value


def _six_digits(values: np.ndarray) -> list[float | None]:
    return [float(f"{value:.6g}") if math.isfinite(value) else None for value in values.tolist()]


def _whole(values: np.ndarray) -> list[int | None]:
    return [int(value) if math.isfinite(value) else None for value in values.tolist()]


def _stamp(history: Path) -> list[str | int] | None:
    with contextlib.suppress(OSError):
        status = history.stat()
        return [history.parent.name, status.st_size, status.st_mtime_ns]
    return None
