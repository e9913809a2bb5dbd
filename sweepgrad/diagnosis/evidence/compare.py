"""The one comparison: two sets of tensors, parameter by parameter, and whether a gap between them is real.

It serves every arrow of an update, and any two runs. A set of tensors is their sketches, side by side.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, TypeVar

import numpy as np

from sweepgrad.diagnosis import tolerances
from sweepgrad.diagnosis.evidence.sketches import length, multiple
from sweepgrad.ledger import Gap, Sketch

# open: a gap that needs a second look. blind: the limit is too loose to mean anything.
Outcome = Literal["agrees", "differs", "open", "blind"]
TELLING_NUMBERS = 3  # Any one number is a multiple of any other.


@dataclass(frozen=True)
class Tensors:
    """What the numbers of a sketch stand for."""

    names: Sequence[str]
    elements: Sequence[int]
    width: int  # numbers for each

    def places(self, sketch: Sketch) -> list[slice]:
        """A script may add parameters to its optimizer, so an early sketch may hold fewer."""
        return [slice(start, start + self.width) for start in range(0, len(sketch), self.width)]

    def lengths(self, sketch: Sketch) -> Sketch:
        lengths: Sketch = np.linalg.norm(sketch.reshape(-1, self.width), axis=1)
        return lengths


@dataclass(frozen=True)
class Part:
    """One tensor's numbers within a sketch."""

    name: str
    place: slice
    elements: int
    size: float  # that its gap is relative to
    gap: Gap


@dataclass(frozen=True, kw_only=True)
class Compared:
    step: int
    got: Sketch
    expected: Sketch
    whole: Gap
    worst: Gap  # of the tensor that is furthest beyond its own limit
    outcome: Outcome
    parts: Sequence[Part] = ()  # A task's gradient is compared in its ranks, and has none.

    @property
    def gap(self) -> Gap:
        """As a whole, unless only a single tensor is out."""
        return self.worst if self.whole.score <= 1 < self.worst.score else self.whole

    @cached_property
    def out(self) -> list[Part]:
        """The tensors beyond their limits, the furthest first."""
        return sorted((part for part in self.parts if part.gap.score > 1), key=lambda part: -part.gap.error)

    @cached_property
    def telling(self) -> list[Part]:
        """The tensors that are more than the rounding of the others."""
        whole = math.hypot(*(part.size for part in self.parts))
        return [part for part in self.parts if part.size > tolerances.NEGLIGIBLE * whole]

    def balanced(self, sketch: Sketch) -> Sketch:
        """With every tensor at one size, so that a fit must explain the small ones too."""
        parts = [sketch[part.place] / part.size for part in self.parts if part.gap.tolerance < tolerances.BLIND]
        return np.concatenate(parts) if parts else sketch

    @cached_property
    def factor(self) -> float | None:
        """If all of it is one multiple of what was expected."""
        if self.parts:
            return _factor(self.balanced(self.got), self.balanced(self.expected))
        factor, rest = multiple(self.got, self.expected)
        is_a_multiple = factor and abs(factor - 1) > self.whole.tolerance / 2 and rest <= self.whole.tolerance
        return factor if is_a_multiple else None

    @cached_property
    def factors(self) -> dict[str, float] | None:
        """If each tensor that is out has a factor of its own."""
        found = {part.name: _factor(self.got[part.place], self.expected[part.place]) for part in self.out}
        factors = {name: factor for name, factor in found.items() if factor is not None}
        return factors if factors and len(factors) == len(found) else None

    @property
    def is_a_multiple(self) -> bool:
        """Chance makes no gap of that kind."""
        enough = any(np.count_nonzero(self.expected[part.place]) >= TELLING_NUMBERS for part in self.out)
        return enough and (self.factor is not None or self.factors is not None)


C = TypeVar("C", bound=Compared)


def compare(
    step: int,
    got: Sketch,
    expected: Sketch,
    tensors: Tensors,
    limit: float,
    noise: Sketch | float = 0.0,
    least_size: Sketch | float = 0.0,
) -> Compared:
    """Each tensor may be off by `limit` times its size, and by its `noise` besides."""
    known = np.isfinite(expected)  # What is not finite in the reference says nothing.
    got, expected = np.where(known, got, 0.0), np.where(known, expected, 0.0)
    noise, least_size = (np.nan_to_num(numbers, posinf=0.0) for numbers in (noise, least_size))
    sizes = np.maximum(tensors.lengths(expected), np.maximum(least_size, noise)).clip(np.finfo(float).tiny)
    with np.errstate(over="ignore", invalid="ignore"):
        errors = np.nan_to_num(tensors.lengths(got - expected) / sizes, nan=math.inf, posinf=math.inf)
        limits = limit + noise / sizes
    parts = [
        Part(name, place, elements, float(size), Gap(float(error), float(own), name))
        for name, elements, place, size, error, own in zip(
            tensors.names, tensors.elements, tensors.places(got), sizes, errors, limits, strict=False
        )
    ]
    none = Gap(0.0, limit)
    return _of_parts(Compared(step=step, got=got, expected=expected, whole=none, worst=none, outcome="agrees"), parts)


def _of_parts(compared: C, parts: list[Part]) -> C:
    size = math.hypot(*(part.size for part in parts))
    limit = math.hypot(*(part.gap.tolerance * part.size for part in parts))
    worst = max((part.gap for part in parts), key=lambda gap: gap.score)
    if not np.isfinite(compared.got).all():
        return replace(compared, parts=parts, whole=Gap(math.inf, limit / size), worst=worst, outcome="differs")
    whole = Gap(length(compared.got - compared.expected) / size, limit / size)
    return replace(compared, parts=parts, whole=whole, worst=worst, outcome="open" if worst.score > 1 else "agrees")


def look_again(first: Sequence[C], second: Mapping[int, C]) -> list[C]:
    """Settles the open gaps by the same comparisons at nudged weights and under other seeds, by update.

    A fault gives the same gap again. A flipped ReLU or a random draw gives another, and so measures the noise.
    """
    pairs = [(one, second[one.step]) for one in first if one.outcome == "open" and one.step in second]
    pairs = [(one, again) for one, again in pairs if one.got.shape == again.got.shape]
    seldom = len(pairs) <= max(1, tolerances.SELDOM * len(first))
    settled = {}
    for one, again in pairs:
        if any(_repeats(part, [(one, again)]) or _repeats(part, pairs) for part in one.out):
            settled[one.step] = replace(one, outcome="differs")
        else:
            settled[one.step] = again if seldom and not again.out else _with_the_noise(one, again)
    return [settled.get(one.step, one) for one in first]


def _repeats(part: Part, pairs: Sequence[tuple[Compared, Compared]]) -> bool:
    """Over the updates in which this tensor is out. The fewer its numbers, the more closely they must repeat."""
    changes = []
    for one, again in pairs:
        if any(other.name == part.name for other in one.out):
            gap, gap_again = ((look.got - look.expected)[part.place] for look in (one, again))
            changes.append(length(gap - gap_again) / length(gap))
    numbers = len(changes) * min(part.elements, part.place.stop - part.place.start)
    needed = min(1 / tolerances.REPEATS, tolerances.BY_CHANCE ** (1 / numbers))
    return math.hypot(*changes) / math.sqrt(len(changes)) < needed


def _with_the_noise(one: C, again: Compared) -> C:
    change = (one.got - one.expected) - (again.got - again.expected)
    parts = []
    for part in one.parts:
        noise = tolerances.REPEATS * length(change[part.place]) / part.size if part.gap.score > 1 else 0.0
        parts.append(replace(part, gap=replace(part.gap, tolerance=max(part.gap.tolerance, noise))))
    wider = _of_parts(one, parts)
    was_out = {part.name for part in one.out}
    loose = any(part.name in was_out and part.gap.tolerance > tolerances.BLIND for part in wider.telling)
    return replace(wider, outcome="blind") if loose or wider.out else wider


def _factor(got: Sketch, expected: Sketch) -> float | None:
    if not np.isfinite(got).all():
        return None
    if not got.any():
        return 0.0 if expected.any() else None
    factor, rest = multiple(got, expected)
    return factor if rest * length(got) < tolerances.EXACT * min(length(got - expected), length(got)) else None
