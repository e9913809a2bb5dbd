"""A cell's history, thinned to what a plot can show. Every spike, dip and gap keeps a point."""

import contextlib
import json
import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import islice, pairwise
from pathlib import Path

from sweepgrad.folder.files import Json, read_json, write_text
from sweepgrad.folder.history import History
from sweepgrad.folder.store import CellFolder
from sweepgrad.spec.version import VERSION

PAGE_POINTS = 60_000  # of one metric, over all cells
FEWEST, MOST = 14, 600  # points of one curve
EVALUATIONS = 200  # An eval/ curve is kept whole up to this length, however large the sweep.
CHUNK = 2048  # rows held at once, so that memory does not grow with the number of steps
AXES = ("step", "examples_seen")
NUMBERS = {int, float, type(None)}  # None was not finite.

Point = tuple[int, int | None, float | None]  # step, examples seen, value


def allowance(cells: int) -> int:
    return max(FEWEST, min(MOST, PAGE_POINTS // max(1, cells)))


def of(folder: CellFolder, points: int, against: Mapping[str, CellFolder]) -> Json | None:
    """Its curves, and under `minus` their differences from those of each cell in `against`.

    Reading histories is most of a report's cost, so the curves are kept beside the history until one of them changes.
    """
    others = {role: other.history_file for role, other in against.items() if _stamp(other.history_file)}
    basis = [VERSION, points, _stamp(folder.history_file), {role: _stamp(path) for role, path in others.items()}]
    if not _stamp(folder.history_file):
        return None
    try:
        if (kept := read_json(folder.curves_file)) and kept.pop("basis", None) == basis:
            return kept
        found = read(folder.history_file, points)
        found["minus"] = {role: difference(folder.history_file, path, points) for role, path in others.items()}
    except OSError:  # A history that is unreadable must not cost the sweep its report.
        return None
    with contextlib.suppress(OSError):
        write_text(folder.curves_file, json.dumps(found | {"basis": basis}, separators=(",", ":")), durable=False)
    return found


def read(history: Path, points: int) -> Json:
    """`steps` and `seen` are shared. A series is its values, and the places in `steps` that they belong to."""
    return _curves(History(history).rows(), points)


def difference(history: Path, other: Path, points: int) -> Json:
    """One history minus another, taken before either is thinned or rounded, and only where both have a value.

    `steps` pairs the rows of equal step. `seen` pairs those of equal examples seen, if those are other pairs.
    """
    in_step = True

    def rows(along: str) -> Iterator[Json]:
        nonlocal in_step
        for own, theirs in _pairs(history, other, along):
            in_step &= own.get("examples_seen") == theirs.get("examples_seen")
            yield _minus(own, theirs)

    found = {"steps": _curves(rows("step"), points)}
    return found if in_step else found | {"seen": _curves(rows("examples_seen"), points)}


def _pairs(history: Path, other: Path, along: str) -> Iterator[tuple[Json, Json]]:
    own, theirs = ((row for row in History(path).rows() if row.get(along) is not None) for path in (history, other))
    partner = next(theirs, None)
    for row in own:
        while partner and partner[along] < row[along]:
            partner = next(theirs, None)
        if partner and partner[along] == row[along]:
            yield row, partner


def _minus(own: Json, theirs: Json) -> Json:
    row = {}
    for name, value in own.items():
        if name in AXES:
            row[name] = value
        elif name in theirs and type(value) in NUMBERS and type(theirs[name]) in NUMBERS:
            gap = math.nan if value is None or theirs[name] is None else value - theirs[name]
            row[name] = gap if math.isfinite(gap) else None
    return row


def _stamp(history: Path) -> list[str | int] | None:
    with contextlib.suppress(OSError):
        status = history.stat()
        return [history.parent.name, status.st_size, status.st_mtime_ns]
    return None


def _series(history: Iterator[Json]) -> dict[str, list[Point]]:
    """The points of each column of numbers, thinned as it is read once there are several chunks of them."""
    series: dict[str, list[Point]] = defaultdict(list)
    while rows := list(islice(history, CHUNK)):
        shapes = dict.fromkeys(map(tuple, rows))  # Most rows have the same columns.
        for name in dict.fromkeys(name for shape in shapes for name in shape):
            if name in AXES or not _numeric(name, rows):
                continue
            series[name] += [(row["step"], row.get("examples_seen"), row[name]) for row in rows if name in row]
            if len(series[name]) > 2 * CHUNK:
                series[name] = thin(series[name], CHUNK)
    return series


def _curves(history: Iterator[Json], points: int) -> Json:
    kept = {}
    for name, found in _series(history).items():
        if name.startswith("eval/"):
            kept[name] = thin(found, max(points, EVALUATIONS))
        else:
            kept[name] = thin(_corners(found), points)
    seen = dict(sorted({step: examples for found in kept.values() for step, examples, _ in found}.items()))
    places = {step: place for place, step in enumerate(seen)}
    return {
        "steps": list(seen),
        "seen": list(seen.values()),
        "series": {
            name: [[rounded(value) for _, _, value in found], [places[step] for step, _, _ in found]]
            for name, found in kept.items()
        },
    }


def thin(points: list[Point], most: int) -> list[Point]:
    """Both ends, and from each equal span of steps its lowest point, its highest, and one that was not finite."""
    if len(points) <= most:
        return points
    steps, _, values = zip(*points, strict=True)
    spans = (most - 2) // (3 if None in values else 2)
    edges = [bisect_left(steps, steps[0] + (steps[-1] - steps[0]) * span / spans) for span in range(spans)]
    kept = {0, len(points) - 1}
    for start, end in pairwise([*edges, len(points)]):
        numbers = values[start:end]
        if None in numbers:
            kept.add(values.index(None, start))
            numbers = tuple(value for value in numbers if value is not None)
        if numbers:
            kept.update((values.index(min(numbers), start), values.index(max(numbers), start)))
    return [points[place] for place in sorted(kept)]


def rounded(value: float | None) -> float | None:
    return float(f"{value:.6g}") if isinstance(value, float) else value


def _corners(points: list[Point]) -> list[Point]:
    """The inside of a flat stretch adds nothing to a line, and most columns are flat."""
    if len(points) < 3:
        return points
    triples = zip(points, points[1:], points[2:], strict=False)
    return [points[0], *[b for a, b, c in triples if not a[2] == b[2] == c[2]], points[-1]]


def _numeric(name: str, rows: list[Json]) -> bool:
    return {type(row.get(name)) for row in rows} <= NUMBERS
