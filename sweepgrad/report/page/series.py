"""A history's columns of numbers as arrays, and the difference of two histories."""

from collections import defaultdict
from dataclasses import dataclass
from itertools import chain, islice
from operator import itemgetter
from pathlib import Path
from typing import Literal

import numpy as np

from sweepgrad.folder.files import Json
from sweepgrad.folder.history import History

CHUNK = 512  # rows that are held as objects at once. In an array a number takes 8 bytes.
AXES = ("step", "examples_seen")
NUMBERS = {int, float, type(None)}


@dataclass(frozen=True)
class Series:
    """One column. `rows` are places in its table's `steps`, and a value that was not finite is NaN."""

    rows: np.ndarray
    values: np.ndarray
    has_unpaired: bool = False  # of a difference: between its points lie some that only one of the two runs has


@dataclass(frozen=True)
class Table:
    steps: np.ndarray
    seen: np.ndarray  # examples. NaN in a row that does not say.
    series: dict[str, Series]


def read(history: Path) -> Table:
    from pydantic_core import from_json  # Three times as fast as json, and too slow to import for every command.

    reading, count = History(history, loads=from_json).rows(), 0
    places: dict[str, list[np.ndarray]] = defaultdict(list)
    values: dict[str, list[np.ndarray]] = defaultdict(list)
    while rows := list(islice(reading, CHUNK)):
        every_row = np.arange(count, count + len(rows), dtype=np.int32)
        for name in dict.fromkeys(chain.from_iterable(rows)):
            having, found = _column(name, rows)
            if set(map(type, found)) <= NUMBERS:
                places[name].append(every_row if having is None else every_row[having])
                values[name].append(np.array(found, dtype=float))
        count += len(rows)
    columns = {name: Series(np.concatenate(places[name]), np.concatenate(values.pop(name))) for name in list(values)}
    steps, seen = (_in_every_row(columns.pop(name, None), count) for name in AXES)
    return Table(steps, seen, {name: _without_blanks(column) for name, column in columns.items()})


def _column(name: str, rows: list[Json]) -> tuple[list[int] | None, list[object]]:
    """The places of the rows that have it, or None if all do, and its values."""
    try:
        return None, list(map(itemgetter(name), rows))
    except KeyError:
        having = [place for place, row in enumerate(rows) if name in row]
        return having, [rows[place][name] for place in having]


def _in_every_row(column: Series | None, count: int) -> np.ndarray:
    filled = np.full(count, np.nan)
    if column:
        filled[column.rows] = column.values
    return filled


def _without_blanks(column: Series) -> Series:
    """A null is a gap in the curve, unless the column is null between most of its values: then it was not logged."""
    is_finite = np.isfinite(column.values)
    if is_finite.all():
        return column
    finite = np.flatnonzero(is_finite)
    blanks = finite[-1] - finite[0] + 1 - len(finite) if len(finite) else 0
    if blanks >= max(2, len(finite) - 1):
        return Series(column.rows[finite], column.values[finite])
    return Series(column.rows, np.where(is_finite, column.values, np.nan))


def difference(own: Table, other: Table, along: Literal["steps", "seen"]) -> Table:
    """Each column minus the other's, only where both have a value at the same step or number of examples seen."""
    own_x, other_x, found = getattr(own, along), getattr(other, along), {}
    for name, series in own.series.items():
        if name in other.series:
            theirs = other.series[name]
            found[name] = _minus(series, own_x[series.rows], theirs, other_x[theirs.rows])
    return Table(own.steps, own.seen, found)


def _minus(own: Series, own_x: np.ndarray, other: Series, other_x: np.ndarray) -> Series:
    if np.array_equal(own_x, other_x):
        mine = theirs = np.arange(len(own_x))
    else:
        _, mine, theirs = np.intersect1d(own_x, other_x, return_indices=True)
    with np.errstate(over="ignore"):
        gaps = own.values[mine] - other.values[theirs]
    has_unpaired = bool((np.diff(mine) > 1).any() or (np.diff(theirs) > 1).any())
    return Series(own.rows[mine], np.where(np.isfinite(gaps), gaps, np.nan), has_unpaired)


def are_in_step(own: Table, other: Table) -> bool:
    """After each step that both have made, they have seen as many examples."""
    _, mine, theirs = np.intersect1d(own.steps, other.steps, assume_unique=True, return_indices=True)
    return np.array_equal(own.seen[mine], other.seen[theirs], equal_nan=True)
