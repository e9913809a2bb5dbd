"""A long curve in few points. NaN stands for a value that was not finite."""

import numpy as np


def extremes(steps: np.ndarray, values: np.ndarray, most: int) -> np.ndarray:
    """The places of both ends, and in each equal span of steps those of its lowest point, its highest and a gap."""
    count, gaps = len(values), np.isnan(values)
    if count <= most:
        return np.arange(count)
    starts = _spans(steps, (most - 2) // (3 if gaps.any() else 2))
    lengths = np.diff(starts, append=count)
    lowest = values == np.repeat(np.fmin.reduceat(values, starts), lengths)
    highest = values == np.repeat(np.fmax.reduceat(values, starts), lengths)
    kept = np.zeros(count + 1, dtype=bool)  # The last place stands for a span that has no such point.
    kept[[0, count - 1]] = True
    for wanted in (lowest, highest, gaps):
        kept[np.minimum.reduceat(np.where(wanted, np.arange(count), count), starts)] = True
    return np.flatnonzero(kept[:count])


def means(steps: np.ndarray, values: np.ndarray, most: int) -> tuple[np.ndarray, np.ndarray]:
    """The middle place and the mean of each equal span of steps. The extremes would give another mean."""
    starts, finite = _spans(steps, most), ~np.isnan(values)
    with np.errstate(over="ignore", invalid="ignore"):
        found = np.add.reduceat(np.where(finite, values, 0.0), starts) / np.add.reduceat(finite.astype(int), starts)
    return starts + np.diff(starts, append=len(values)) // 2, found


def _spans(steps: np.ndarray, count: int) -> np.ndarray:
    """The first place of each span that holds a point."""
    edges = steps[0] + (steps[-1] - steps[0]) * np.arange(count) / count
    return np.unique(np.searchsorted(steps, edges))
