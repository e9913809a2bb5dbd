"""One update as all its ranks saw it, and the arithmetic on its sketches."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from sweepgrad.ledger import Backward, Clip, Row, Sketch

NEVER_FIRES = 1e6  # A threshold this high only measures the norm.


def length(sketch: Sketch) -> float:
    return float(np.linalg.norm(sketch))


def distance(sketch: Sketch, other: Sketch) -> float:
    """Relative to the longer of the two."""
    longer = max(length(sketch), length(other))
    return length(sketch - other) / longer if longer else 0.0


def multiple(sketch: Sketch, of: Sketch) -> tuple[float, float]:
    """The factor that best turns `of` into `sketch`, and the share of `sketch` that it leaves unexplained."""
    if not (sketch.any() and of.any()):
        return (0.0, 1.0) if sketch.any() or of.any() else (1.0, 0.0)
    factor = float(sketch @ of / (of @ of))
    return factor, length(sketch - factor * of) / length(sketch)


def mixture(sketch: Sketch, parts: Sequence[Sketch]) -> tuple[list[float], float] | None:
    """Like `multiple`, for several parts. None when there are so many that anything would fit."""
    if len(parts) > len(sketch) // 2 or np.count_nonzero(sketch) < 2 * len(parts):
        return None
    weights = np.linalg.lstsq(np.array(parts).T, sketch, rcond=None)[0]
    return weights.tolist(), length(sketch - weights @ np.array(parts)) / length(sketch)


def alike(numbers: Sequence[float], tolerance: float) -> bool:
    return not numbers or max(numbers) - min(numbers) <= tolerance * max(map(abs, numbers))


def real_clips(row: Row) -> list[Clip]:
    return [
        clip
        for clip in row.clips
        if clip.threshold / clip.scale < NEVER_FIRES or clip.threshold < 100 * clip.norm < math.inf
    ]


def after_last_backward(row: Row) -> list[Clip]:
    last = max((i for i, event in enumerate(row.events) if any(event is b for b in row.backwards)), default=-1)
    return [event for event in row.events[last + 1 :] if isinstance(event, Clip) and event.how != "bucket"]


@dataclass(frozen=True)
class Path:
    """How the gradient at the optimizer relates to the backwards that made it."""

    unclipped: Sketch  # what the optimizer would have got without the final clip
    factors: list[float]  # for each rank: the weight of its backwards in that gradient, times the world size
    residual: float  # the share that no such weights explain
    after_clip: float  # a factor that was applied between the clip and the step
    threshold: float | None  # of the final clip, in the optimizer's units


@dataclass(frozen=True)
class Update:
    rows: tuple[Row, ...]

    @property
    def step(self) -> int:
        return self.rows[0].step

    @property
    def ranks(self) -> int:
        return len(self.rows)

    @cached_property
    def backwards(self) -> list[list[Backward]]:
        return [row.backwards for row in self.rows]

    @property
    def window(self) -> int:
        return max(map(len, self.backwards))

    @cached_property
    def finite(self) -> bool:
        sketches = [row.gradient for row in self.rows] + [b.own for rank in self.backwards for b in rank]
        return not any(row.skipped for row in self.rows) and bool(np.isfinite(sketches).all())

    @property
    def tolerance(self) -> float:
        """For sums of the same numbers in another order. Faults in clearing, syncing or clipping are near 1."""
        return max(2e-5, 8 * max(row.epsilon for row in self.rows))

    @cached_property
    def own_sums(self) -> list[Sketch]:
        return [sum((b.own / b.scale for b in rank), np.zeros_like(self.rows[0].gradient)) for rank in self.backwards]

    @cached_property
    def magnitude(self) -> float:
        return sum(length(b.own) / b.scale for rank in self.backwards for b in rank) / self.ranks

    @cached_property
    def path(self) -> Path:
        row, mean = self.rows[0], np.mean(self.own_sums, axis=0)
        unclipped, after_clip, threshold, stray = row.gradient, 1.0, None, 0.0
        if clips := after_last_backward(row):
            after_clip, stray = multiple(row.gradient, clips[-1].after / clips[-1].scale)
            unclipped = after_clip * clips[0].before / clips[0].scale
            threshold = min(clip.threshold / clip.scale for clip in clips) * after_clip
            threshold = threshold if real_clips(row) else None
        factor, residual = multiple(unclipped, mean)
        # Where pieces cancel, rounding is large against their sum. Measure it against the pieces.
        cancelling = min(1.0, length(mean) / self.magnitude) if self.magnitude and unclipped.any() else 1.0
        factors = [factor] * self.ranks
        if residual * cancelling > self.tolerance and self.ranks > 1:
            fit = mixture(unclipped, self.own_sums)
            if fit and fit[1] * cancelling <= self.tolerance and min(fit[0]) > 1e-4 * max(fit[0]):
                factors, residual = [weight * self.ranks for weight in fit[0]], fit[1]
        return Path(unclipped, factors, max(residual * cancelling, stray), after_clip, threshold)


def times(factor: float, update: Update) -> str:
    """A factor in the user's terms: "4.00 times the reference's, which is the number of micro-batches"."""
    scale = max((b.scale for rank in update.backwards for b in rank), default=1.0)
    meanings: dict[float, list[str]] = {}
    for number, name in ((update.window, "the number of micro-batches"), (update.ranks, "the number of ranks")):
        meanings.setdefault(number, []).append(name)
    meanings.setdefault(update.window * update.ranks, ["micro-batches times ranks"])
    meanings.setdefault(scale, ["the loss scale"])
    digits = 2 if abs(factor - 1) > 0.05 else math.ceil(-math.log10(abs(factor - 1) or 1e-9)) + 1
    text = f"{factor:.{digits}f} times the reference's" if abs(factor) >= 0.1 else f"{factor:.3g} times the reference's"
    for amount, names in meanings.items():
        for value, prefix in ((amount, ""), (1 / max(amount, 1), "one over ")):
            if amount > 1 and math.isclose(factor, value, rel_tol=0.02):
                return f"{text}, which is {prefix}{' and also '.join(names)}"
    return text
