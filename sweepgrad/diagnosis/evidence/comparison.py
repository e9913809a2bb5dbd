"""One update's gradient beside an independent one, and the simplest account of how the two differ."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

import numpy as np

from sweepgrad.diagnosis.evidence.sketches import alike, distance, length, mixture, multiple
from sweepgrad.diagnosis.evidence.update import Update
from sweepgrad.diagnosis.tolerances import EXACT
from sweepgrad.ledger import Gap, Sketch

Outcome = Literal["agrees", "differs", "unsure", "blind"]  # blind: its limit is too loose to mean anything


@dataclass(frozen=True)
class Part:
    """One parameter's numbers within a sketch."""

    name: str
    place: slice
    elements: int
    size: float  # of its gradient, or of the rounding that it holds if that is more
    gap: Gap


@dataclass(frozen=True)
class Comparison:
    update: Update
    got: Sketch
    expected: Sketch
    whole: Gap
    worst: Gap  # of the parameter that is furthest beyond its own limit
    outcome: Outcome

    # Against a script's twin
    twin: Update | None = None
    parts: list[Part] = field(default_factory=list)
    repeats: bool = True  # the twin gave its gradient again, one update later and under other seeds
    steady: bool = False  # the parameters that are out were so by the same ratios in the other updates
    same_code: bool | None = None  # given one micro-batch alone, the twin computed what the rank did
    grows_with_the_batch: bool = False  # copies of that micro-batch gave another gradient, by about as much as the gap

    # Against a task's replay
    precision: str = "fp32"
    own_precision: bool = True
    threshold: float | None = None  # the trial's max_norm

    @property
    def gap(self) -> Gap:
        """As a whole, unless only a single parameter is out."""
        return self.worst if self.whole.score <= 1 < self.worst.score else self.whole

    @cached_property
    def out(self) -> list[Part]:
        """The parameters beyond their limits, the furthest first."""
        return sorted((part for part in self.parts if part.gap.score > 1), key=lambda part: -part.gap.error)

    def balanced(self, sketch: Sketch) -> Sketch:
        """With every parameter at one size, so that a fit must explain the small ones too."""
        parts = [sketch[part.place] / part.size for part in self.parts if part.size]
        return np.concatenate(parts) if parts else sketch

    @cached_property
    def factor(self) -> float | None:
        """If the gradient is a multiple of the expected one."""
        if self.twin:
            return _factor(self.balanced(self.got), self.balanced(self.expected))
        factor, rest = multiple(self.got, self.expected)
        return (
            factor if factor and abs(factor - 1) > self.whole.tolerance / 2 and rest <= self.whole.tolerance else None
        )

    @cached_property
    def factors(self) -> dict[str, float] | None:
        """If each parameter that is out has a factor of its own."""
        found = {part.name: _factor(self.got[part.place], self.expected[part.place]) for part in self.out}
        factors = {name: factor for name, factor in found.items() if factor is not None}
        # Any one number is a multiple of any other, but not by the same ratio each time.
        telling = self.steady or any(np.count_nonzero(self.expected[part.place]) >= 3 for part in self.out)
        return factors if telling and len(factors) == len(found) else None

    @cached_property
    def shares(self) -> list[float] | None:
        """If the expected gradient is that of the same micro-batches, weighted unequally: each one's share."""
        owns = [self.balanced(b.own / b.scale) for rank in self.update.backwards for b in rank]
        expected = self.balanced(self.expected)
        fit = mixture(expected, owns) if expected.any() else None
        exact = fit and fit[1] < EXACT * distance(self.balanced(self.got), expected)
        if not (fit and exact and min(fit[0]) > -1e-3) or alike(fit[0], 1e-3):
            return None
        return [weight / sum(fit[0]) for weight in fit[0]]

    @cached_property
    def off_by_the_weights(self) -> bool:
        """As when a weight penalty counts more or less. A penalty on absolute values fits this well too."""
        gap, weights = self.got - self.expected, self.update.rows[0].weights
        places = [part.place for part in self.out if part.elements >= 8] or [slice(None)]
        return multiple(*(np.concatenate([sketch[p] for p in places]) for sketch in (gap, weights)))[1] < 0.35

    @property
    def explained(self) -> bool:
        return self.factor is not None or self.factors is not None or self.shares is not None


def _factor(got: Sketch, expected: Sketch) -> float | None:
    if not got.any():
        return 0.0 if expected.any() else None
    factor, rest = multiple(got, expected)
    return factor if rest * length(got) < EXACT * min(length(got - expected), length(got)) else None
