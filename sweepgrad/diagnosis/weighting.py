"""How much each example or token weighs in an update, from the gradients that reached its losses."""

from collections import defaultdict
from dataclasses import dataclass, replace

from sweepgrad.diagnosis.update import Update, alike
from sweepgrad.diagnosis.verdict import Cause
from sweepgrad.ledger import Term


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
        return max(1e-5, 2 * max(term.epsilon for term in self.terms))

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


def mean_of_means(weighting: Weighting, step: int) -> Cause | None:
    """Units weigh differently, and that is because pieces, ranks or micro-steps with unequal counts weigh the same."""
    if weighting.even or not all(term.even for term in weighting.terms):
        return None
    for name, group_of in (("pieces", lambda p: p), ("ranks", lambda p: p[0]), ("micro-steps", lambda p: p[1])):
        weights: dict[object, float] = defaultdict(float)
        counts: dict[object, float] = defaultdict(float)
        for term, weight, place in zip(weighting.terms, weighting.weights, weighting.places, strict=True):
            weights[group_of(place)] += weight
            counts[group_of(place)] += term.count
        least, most = min(counts.values()), max(counts.values())
        if most > least and alike(list(weights.values()), weighting.tolerance):
            effect = (
                f"one unit weighs up to {most / least:.3g} times another" if least else "an empty one dilutes the rest"
            )
            evidence = f"{name} with counts from {least:.4g} to {most:.4g} weighed the same, so {effect}"
            return Cause("mean_of_means", evidence, step, weighting.terms[0].site)
    return None
