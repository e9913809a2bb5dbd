"""One update as all its ranks saw it."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from sweepgrad.diagnosis.evidence.sketches import distance, length, mixture, multiple
from sweepgrad.diagnosis.tolerances import EPSILONS_OF_A_SUM, NEGLIGIBLE, NEVER_FIRES, SAME_SUM
from sweepgrad.ledger import Backward, Clip, Mark, Row, Sketch

NEAR_THE_NORM = 100  # times. A threshold that is no further above it is meant, however high.


def _met_a_gradient(clip: Clip) -> bool:
    """ZeRO takes it out of .grad."""
    return bool(clip.norm or clip.before.any())


def real_clips(row: Row) -> list[Clip]:
    return [
        clip
        for clip in filter(_met_a_gradient, row.clips)
        if clip.threshold / clip.scale < NEVER_FIRES or clip.threshold < NEAR_THE_NORM * clip.norm < math.inf
    ]


def after_last_backward(row: Row) -> list[Clip]:
    last = max((i for i, event in enumerate(row.events) if any(event is b for b in row.backwards)), default=-1)
    clips = (event for event in row.events[last + 1 :] if isinstance(event, Clip))
    return [clip for clip in clips if clip.how != "bucket" and _met_a_gradient(clip)]


def last_clearing(row: Row) -> int:
    """How many of the row's backwards were wiped out before the step."""
    backwards = row.backwards
    held_next = [b.before for b in backwards[1:]] + [row.gradient]
    wiped = [i + 1 for i, b in enumerate(backwards) if b.after.any() and not held_next[i].any()]
    overflowed = row.skipped or not all(np.isfinite(b.after).all() for b in backwards)  # Such a one is rightly dropped.
    return 0 if overflowed else max(wiped, default=0)


def between(row: Row, first: Backward, second: Backward | None) -> list[Backward | Clip | Mark]:
    rest = list(itertools.dropwhile(lambda event: event is not first, row.events))[1:]
    return list(itertools.takewhile(lambda event: event is not second, rest))


@dataclass(frozen=True)
class Unclipped:
    gradient: Sketch  # what one rank's optimizer would have got without the final clip
    after: float = 1.0  # a factor that was applied between the clip and the step
    stray: float = 0.0  # the share of the optimizer's gradient that this factor leaves unexplained
    threshold: float | None = None  # in the optimizer's units


def _without_the_clip(row: Row) -> Unclipped:
    if not (clips := after_last_backward(row)):
        return Unclipped(row.gradient)
    after, stray = multiple(row.gradient, clips[-1].after / clips[-1].scale)
    threshold = min(clip.threshold / clip.scale for clip in clips) * after if real_clips(row) else None
    return Unclipped(after * clips[0].before / clips[0].scale, after, stray, threshold)


@dataclass(frozen=True)
class GradientFit:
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
    def has_finite_weights(self) -> bool:
        return bool(np.isfinite([row.weights for row in self.rows]).all())

    @property
    def tolerance(self) -> float:
        """For sums of the same numbers in another order. Faults in clearing, syncing or clipping are near 1."""
        return max(SAME_SUM, 2 * EPSILONS_OF_A_SUM * max(row.epsilon for row in self.rows))

    @cached_property
    def own_sums(self) -> list[Sketch]:
        return [sum((b.own / b.scale for b in rank), np.zeros_like(self.rows[0].gradient)) for rank in self.backwards]

    @cached_property
    def magnitude(self) -> float:
        return sum(length(b.own) / b.scale for rank in self.backwards for b in rank) / self.ranks

    @property
    def by_hand(self) -> bool:
        return self.rows[0].by_hand

    @cached_property
    def gradient(self) -> Sketch:
        """The mean of what the ranks' optimizers got. An optimizer may take that mean itself."""
        mean: Sketch = np.mean([row.gradient for row in self.rows], axis=0)
        return mean

    @cached_property
    def fit(self) -> GradientFit:
        each = [_without_the_clip(row) for row in self.rows]
        clip, unclipped = each[0], np.mean([own.gradient for own in each], axis=0)
        mean = np.mean(self.own_sums, axis=0)
        factor, residual = multiple(unclipped, mean)
        # Where pieces cancel, rounding is large against their sum. Measure it against the pieces.
        cancelling = min(1.0, length(mean) / self.magnitude) if self.magnitude and unclipped.any() else 1.0
        factors = [factor] * self.ranks
        if residual * cancelling > self.tolerance and self.ranks > 1:
            mixed = mixture(unclipped, self.own_sums)
            if mixed and mixed[1] * cancelling <= self.tolerance and min(mixed[0]) > NEGLIGIBLE * max(mixed[0]):
                factors, residual = [weight * self.ranks for weight in mixed[0]], mixed[1]
        return GradientFit(unclipped, factors, max(residual * cancelling, clip.stray), clip.after, clip.threshold)

    @cached_property
    def synced(self) -> bool:
        """All ranks stepped with one gradient."""
        return not self.finite or max(distance(r.gradient, self.rows[0].gradient) for r in self.rows) <= self.tolerance

    @property
    def never_reduced(self) -> bool:
        """FSDP kept each rank's gradient to itself, so the shards got none."""
        return all(row.sharded and not (row.syncs or row.gradient.any()) for row in self.rows) and self.magnitude > 0

    @property
    def edited(self) -> bool:
        """The gradient at the optimizer is no weighted sum of the backwards."""
        return self.finite and self.fit.residual > self.tolerance

    @property
    def intact(self) -> bool:
        return self.finite and not self.edited and self.fit.factors[0] != 0

    @cached_property
    def clipped_early(self) -> tuple[Row, Clip] | None:
        """The first clip that a backward of the same update followed."""
        for row, backwards in zip(self.rows, self.backwards, strict=True):
            places = {id(event): place for place, event in enumerate(row.events)}
            for clip in real_clips(row):
                comes_early = len(backwards) > 1 and places[id(clip)] < places[id(backwards[-1])]
                if comes_early and (clip.how != "bucket" or self.ranks == 1):
                    return row, clip
        return None

    @property
    def loss_scale(self) -> float:
        return max((backward.scale for rank in self.backwards for backward in rank), default=1.0)

    @property
    def backward_site(self) -> str | None:
        return next((backward.site for backward in self.backwards[0]), None)

    def handovers(self) -> Iterator[tuple[Row, int, Backward, Backward]]:
        """Each place where a rank's running sum passes from one backward to the next, with the backwards so far."""
        for row, backwards in zip(self.rows, self.backwards, strict=True):
            for done, (first, second) in enumerate(itertools.pairwise(backwards), 1):
                yield row, done, first, second
