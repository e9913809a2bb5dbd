"""How much each example or token weighs in an update, from the gradients that reached its losses."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace

from sweepgrad.diagnosis.evidence.sketches import alike
from sweepgrad.diagnosis.evidence.update import Update
from sweepgrad.ledger import Split, Term

SAME_WEIGHT, SAME_COUNT = 1e-5, 1e-6  # as far as fp32 can tell
OF_A_FIT = 10  # times the gradient's limit: how far weights that were fitted to it may be off


@dataclass(frozen=True)
class Weighting:
    """One loss term over all the pieces of an update."""

    terms: list[Term]
    weights: list[float]  # of each piece, in the gradient that the optimizer gets
    places: list[tuple[int, int]]  # (rank, micro-batch) of each piece

    @property
    def total(self) -> float:
        return sum(self.weights)

    @property
    def count(self) -> float:
        return sum(term.count for term in self.terms)

    @property
    def tolerance(self) -> float:
        return max(SAME_WEIGHT, 2 * max(term.epsilon for term in self.terms))

    @property
    def even(self) -> bool:
        """Every counted unit weighs the same, as in one mean over the whole batch."""
        pairs = list(zip(self.terms, self.weights, strict=True))
        per_unit = [weight / term.count for term, weight in pairs if term.count]
        wasted = any(weight for term, weight in pairs if not term.count)
        return all(term.even for term in self.terms) and alike(per_unit, self.tolerance) and not (wasted and per_unit)


def _pooled(terms: list[Term]) -> list[Term]:
    """Calls of one function over as many units, as one term."""
    found: dict[tuple[str, float], Term] = {}
    for term in terms:
        name = term.key.partition(" ")[0]
        first = found.get((name, term.count), replace(term, key=name, weight=0.0))
        found[name, term.count] = replace(first, weight=first.weight + term.weight, even=first.even and term.even)
    return list(found.values())


def weightings(update: Update, factors: list[float] | None = None, pool: bool = False) -> dict[str, Weighting]:
    """`factors`: for each rank, what was done to its gradient after the backwards."""
    found: dict[str, Weighting] = defaultdict(lambda: Weighting([], [], []))
    for rank, backwards in enumerate(update.backwards):
        for micro, backward in enumerate(backwards):
            for term in _pooled(backward.terms) if pool else backward.terms:
                found[term.key].terms.append(term)
                found[term.key].weights.append(term.weight * (factors[rank] if factors else 1.0) / update.ranks)
                found[term.key].places.append((rank, micro))
    return dict(found)


def equal_despite_counts(weighting: Weighting) -> tuple[str, float, float] | None:
    """If units weigh differently because groups with unequal counts weigh the same: the groups, and their least and
    greatest count.
    """
    if weighting.even or not all(term.even for term in weighting.terms):
        return None
    groups: dict[str, Callable[[tuple[int, int]], object]] = {
        "micro-batches": lambda place: place,
        "ranks": lambda place: place[0],
        "micro-steps": lambda place: place[1],
    }
    for name, group_of in groups.items():
        weights: dict[object, float] = defaultdict(float)
        counts: dict[object, float] = defaultdict(float)
        for term, weight, place in zip(weighting.terms, weighting.weights, weighting.places, strict=True):
            weights[group_of(place)] += weight
            counts[group_of(place)] += term.count
        least, most = min(counts.values()), max(counts.values())
        if most > least and alike(list(weights.values()), weighting.tolerance):
            return name, least, most
    return None


def equal_counts(update: Update) -> Weighting | None:
    """The update's only term, if its micro-batches weigh differently though each counts as much as the next."""
    terms = list(weightings(update).values())
    alone = len(terms) == 1 and alike([term.count for term in terms[0].terms], SAME_COUNT)
    return terms[0] if alone and not terms[0].even else None


def by_rank(term: Weighting, update: Update) -> bool:
    """A micro-batch's weight depends on nothing but its rank."""
    pairs = {(rank, weight) for (rank, _), weight in zip(term.places, term.weights, strict=True)}
    return update.window > 1 and len(pairs) == update.ranks


def adds_up(split: Split) -> bool:
    """The weights that reproduce the whole batch are those of a mean."""
    return math.isclose(sum(split.fitted or ()), 1, rel_tol=OF_A_FIT * split.gap.tolerance)
