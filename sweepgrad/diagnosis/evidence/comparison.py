"""One update's gradient beside an independent one, and the simplest account of how the two differ."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from sweepgrad.diagnosis.evidence.compare import Compared
from sweepgrad.diagnosis.evidence.sketches import alike, distance, mixture, multiple
from sweepgrad.diagnosis.evidence.update import Update
from sweepgrad.diagnosis.tolerances import EXACT, LEAST_FACTOR, SAME_FACTOR

LIKE_THE_WEIGHTS = 0.35  # of a gap may be left unexplained by them, so that a penalty on absolute values fits too
LEAST_ELEMENTS = 8  # Anything fits a smaller parameter.


@dataclass(frozen=True, kw_only=True)
class Comparison(Compared):
    update: Update
    twin: Update | None = None  # of a script

    # Against a task's replay
    precision: str = "fp32"
    own_precision: bool = True
    threshold: float | None = None  # the trial's max_norm

    @cached_property
    def shares(self) -> list[float] | None:
        """If the expected gradient is that of the same micro-batches, weighted unequally: each one's share."""
        owns = [self.balanced(b.own / b.scale) for rank in self.update.backwards for b in rank]
        expected = self.balanced(self.expected)
        fit = mixture(expected, owns) if expected.any() else None
        if fit is None:
            return None
        weights, rest = fit
        exact = rest < EXACT * distance(self.balanced(self.got), expected)
        if not exact or min(weights) < -LEAST_FACTOR or alike(weights, LEAST_FACTOR):
            return None
        return [weight / sum(weights) for weight in weights]

    @cached_property
    def off_by_the_weights(self) -> bool:
        """As when a weight penalty or a decay counts more or less."""
        places = [part.place for part in self.out if part.elements >= LEAST_ELEMENTS] or [slice(None)]
        gap, weights = self.got - self.expected, self.update.rows[0].weights
        _, rest = multiple(*(np.concatenate([sketch[place] for place in places]) for sketch in (gap, weights)))
        return rest < LIKE_THE_WEIGHTS

    @property
    def explained(self) -> bool:
        return self.factor is not None or self.factors is not None or self.shares is not None

    def rescaled_by(self, factor: float) -> bool:
        """Between the backwards and the step, beyond what the twin does there."""
        if self.twin is None or not (self.update.intact and self.twin.intact):
            return False
        return math.isclose(self.update.fit.factors[0] / self.twin.fit.factors[0], factor, rel_tol=SAME_FACTOR)
