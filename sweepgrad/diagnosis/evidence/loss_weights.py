"""The weights that a script gives torch's loss functions, in every update, against those that its twin gives them.

This needs neither the same weights nor the same examples, so it reaches the updates that no replay compares.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field

from sweepgrad.diagnosis.evidence import windows
from sweepgrad.diagnosis.evidence.sketches import alike
from sweepgrad.diagnosis.evidence.update import Update
from sweepgrad.diagnosis.evidence.weighting import Weighting, equal_despite_counts, weightings
from sweepgrad.diagnosis.tolerances import LEAST_FACTOR, SAME_FACTOR
from sweepgrad.ledger import Gap

Series = list[tuple[Update, Weighting]]  # one term, update after update
SHORT_WINDOW = 0.01  # A short window may weigh this much less than a full one.
STEADY = 0.75  # of the updates must show one factor


@dataclass(frozen=True)
class Scaled:
    update: Update
    factor: float
    gap: Gap
    term: Weighting | None  # None if it is the only one


@dataclass
class Weighed:
    uneven: Series = field(default_factory=list)  # terms whose units weigh differently, where the twin's do not
    scaled: list[Scaled] = field(default_factory=list)  # terms that weigh a steady multiple of the twin's
    short: list[tuple[Update, float]] = field(default_factory=list)  # short windows that weigh less, and their share
    settled: bool = False  # every term that was seen weighs what the twin's does

    @property
    def told(self) -> bool:
        return bool(self.settled or self.uneven or self.scaled or self.short)


def weigh(updates: Sequence[Update], twin: Sequence[Update]) -> Weighed:
    as_stepped = any(update.intact for update in updates)
    found = _weigh(updates, twin, as_stepped)
    rescaled = not alike([update.fit.factors[0] for update in updates if update.intact], LEAST_FACTOR)
    if twin and rescaled and not found.told:  # A clip written by hand hides the weights.
        return _weigh(updates, twin, as_stepped=False)
    return _weigh(updates, twin, as_stepped, pool=True) if not found.told and _shares_vary(twin) else found


def _weighed(updates: Sequence[Update], as_stepped: bool, pool: bool) -> list[tuple[Update, dict[str, Weighting]]]:
    """`as_stepped` allows for what the script did to the gradient after its backwards, such as dividing it."""
    if as_stepped:
        return [(update, weightings(update, update.fit.factors, pool)) for update in updates if update.intact]
    return [(u, weightings(u, pool=pool)) for u in updates if u.finite and not u.rows[0].syncs_by_hand]


def _shares_vary(twin: Sequence[Update]) -> bool:
    """As in mixup: each update divides one total among its terms anew."""
    terms = [weightings(update) for update in twin if update.finite]
    firsts = [next(iter(found.values())).total for found in terms if found]
    totals = [sum(weighting.total for weighting in found.values()) for found in terms]
    return not alike(firsts, LEAST_FACTOR) and alike(totals, LEAST_FACTOR)


def _weigh(updates: Sequence[Update], twin: Sequence[Update], as_stepped: bool, pool: bool = False) -> Weighed:
    own = _weighed(updates, as_stepped, pool)
    by_step = {u.step: terms for u, terms in _weighed(twin, as_stepped and any(u.intact for u in twin), pool)}
    keys = list(dict.fromkeys(key for _, terms in own for key in terms))
    found, full = Weighed(settled=bool(keys and by_step)), windows.usual(updates)
    for key in keys:
        series = [(u, terms[key]) for u, terms in own if key in terms and terms[key].count and terms[key].total]
        meant = {step: terms[key] for step, terms in by_step.items() if key in terms}
        # A term that is uneven in one process too, such as a mean of per-sequence means, is so by design.
        even = all(weighting.even for weighting in (meant.values() if twin else _within_one_backward(series)))
        uneven = [(update, weighting) for update, weighting in series if not weighting.even] if even else []
        meant = {step: weighting for step, weighting in meant.items() if weighting.count and weighting.total}
        pairs = [(u, weighting, meant[u.step]) for u, weighting in series if u.step in meant and u.window == full]
        found.settled &= even and not uneven
        _compare_with_twin(found, pairs, several=len(keys) > 1)
        short = _short_window(series, full, {u.step: meant[u.step] for u, _ in series if u.step in meant})
        found.short += [short] if short else []
        uneven = [(update, weighting) for update, weighting in uneven if equal_despite_counts(weighting)]
        found.uneven += [pair for pair in uneven if pair[0].window == full or (pair[0].window < full and not short)]
    return found


def _within_one_backward(series: Series) -> list[Weighting]:
    found = []
    for _, weighting in series:
        own = [i for i, place in enumerate(weighting.places) if place == weighting.places[0]]
        found.append(Weighting([weighting.terms[i] for i in own], [weighting.weights[i] for i in own], []))
    return found


def _ratios(weighting: Weighting, other: Weighting) -> tuple[float, float]:
    """In all, and for each unit. With other examples than the twin's, a mean keeps the first and a sum the second."""
    total = weighting.total / other.total
    return total, total * other.count / weighting.count


def _compare_with_twin(found: Weighed, pairs: list[tuple[Update, Weighting, Weighting]], several: bool) -> None:
    if not pairs:
        found.settled = False
        return
    update, weighting, _ = pairs[0]
    tolerance = max(LEAST_FACTOR, 2 * weighting.tolerance, update.tolerance)
    candidates = list(zip(*(_ratios(own, other) for _, own, other in pairs), strict=True))
    if any(all(abs(ratio - 1) <= tolerance for ratio in ratios) for ratios in candidates):
        return
    found.settled = False
    for ratios in candidates:
        factor = statistics.median(ratios)
        near = sum(abs(ratio / factor - 1) <= tolerance for ratio in ratios)
        steady = near >= max(STEADY * len(ratios), min(2, len(ratios)))
        if steady and abs(factor - 1) > tolerance and (len(ratios) > 1 or math.isclose(*_ratios(*pairs[0][1:]))):
            found.scaled.append(Scaled(update, factor, Gap(abs(factor - 1), tolerance), weighting if several else None))
            return


def _short_window(series: Series, full: int, twin: dict[int, Weighting]) -> tuple[Update, float] | None:
    totals = [weighting.total for update, weighting in series if update.window == full]
    for update, weighting in series:
        if update.window >= full or not totals or not alike(totals, LEAST_FACTOR):
            continue
        share = weighting.total / totals[0]
        if update.step in twin:  # A sum, or a mean over a fixed number, is rightly smaller in the twin too.
            meant, usual = twin[update.step].total, max(other.total for other in twin.values())
            wrong = not math.isclose(weighting.total, meant, rel_tol=SAME_FACTOR)
            wrong &= math.isclose(meant, usual, rel_tol=LEAST_FACTOR)
        else:
            wrong = weighting.terms[0].reduction == "mean"
        if wrong and share < 1 - SHORT_WINDOW:
            return update, share
    return None
