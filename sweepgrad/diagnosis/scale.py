"""Causes in the weights that a script gives its losses, and in the threshold that it clips at."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field

from sweepgrad.diagnosis import flow, windows
from sweepgrad.diagnosis.update import Update, alike, times
from sweepgrad.diagnosis.verdict import Cause
from sweepgrad.diagnosis.weighting import Weighting, mean_of_means, weightings
from sweepgrad.ledger import Gap

LEAST = 1e-3  # The smallest factor that is called a fault: what it is measured through holds to about 1e-5.


@dataclass
class Weighed:
    causes: list[Cause] = field(default_factory=list)
    gap: Gap | None = None
    settled: bool = False  # every loss term that was seen weighs what the twin's does


def intact(update: Update) -> bool:
    """All ranks step with one gradient, and it is a weighted sum of the update's backwards."""
    whole = update.finite and update.path.residual <= update.tolerance and update.path.factors[0] != 0
    return whole and not flow.ranks_not_synced(update)


def _weighed(updates: Sequence[Update], as_stepped: bool, pool: bool) -> list[tuple[Update, dict[str, Weighting]]]:
    """`as_stepped` allows for what the script did to the gradient after its backwards, such as dividing it."""
    if as_stepped:
        return [(update, weightings(update, update.path.factors, pool)) for update in updates if intact(update)]
    return [(u, weightings(u, pool=pool)) for u in updates if u.finite and not u.rows[0].syncs_by_hand]


def weigh(updates: Sequence[Update], twin: Sequence[Update]) -> Weighed:
    as_stepped = any(map(intact, updates))
    found = _weigh(updates, twin, as_stepped)
    rescaled = not alike([update.path.factors[0] for update in updates if intact(update)], LEAST)
    if twin and rescaled and not (found.settled or found.causes):  # A clip written by hand hides the weights.
        found = _weigh(updates, twin, as_stepped=False)
    elif not (found.settled or found.causes) and _shares_vary(twin):
        found = _weigh(updates, twin, as_stepped, pool=True)
    return found


def _shares_vary(twin: Sequence[Update]) -> bool:
    """As in mixup: each update divides one total among its terms anew."""
    terms = [weightings(update) for update in twin if update.finite]
    firsts = [next(iter(found.values())).total for found in terms if found]
    return not alike(firsts, LEAST) and alike([sum(w.total for w in found.values()) for found in terms], LEAST)


def _weigh(updates: Sequence[Update], twin: Sequence[Update], as_stepped: bool, pool: bool = False) -> Weighed:
    own, trusted = _weighed(updates, as_stepped, pool), _weighed(twin, as_stepped and any(map(intact, twin)), pool)
    by_step = {update.step: terms for update, terms in trusted}
    keys = list(dict.fromkeys(key for _, terms in own for key in terms))
    found, full = Weighed(settled=bool(keys and trusted)), windows.usual(updates)
    for key in keys:
        series = [
            (update, terms[key]) for update, terms in own if key in terms and terms[key].count and terms[key].total
        ]
        # A term that is uneven in one process too, such as a mean of per-sequence means, is so by design.
        by_design = [terms[key] for terms in by_step.values() if key in terms] if twin else _within_one_backward(series)
        if all(weighting.even for weighting in by_design):
            uneven = [(update, weighting) for update, weighting in series if not weighting.even]
            found.settled &= not uneven
            found.causes += [
                cause for update, w in uneven if update.window == full and (cause := mean_of_means(w, update.step))
            ][:1]
            short = [
                cause for update, w in uneven if update.window < full and (cause := mean_of_means(w, update.step))
            ][:1]
        else:
            short, found.settled = [], False
        pairs = [(update, w, by_step[update.step][key]) for update, w in series if key in by_step.get(update.step, {})]
        pairs = [pair for pair in pairs if pair[2].count and pair[2].total]
        _compare_with_twin(found, [pair for pair in pairs if pair[0].window == full], key if len(keys) > 1 else None)
        window = _short_window(series, full, {update.step: other for update, _, other in pairs})
        found.causes += [window] if window else short
    return found


def _within_one_backward(series: list[tuple[Update, Weighting]]) -> list[Weighting]:
    found = []
    for _, weighting in series:
        own = [i for i, place in enumerate(weighting.places) if place == weighting.places[0]]
        found.append(Weighting([weighting.terms[i] for i in own], [weighting.weights[i] for i in own], []))
    return found


def _ratios(weighting: Weighting, other: Weighting) -> tuple[float, float]:
    """In all, and for each unit. With other examples than the twin's, a mean keeps the first and a sum the second."""
    total = weighting.total / other.total
    return total, total * other.count / weighting.count


def _compare_with_twin(found: Weighed, pairs: list[tuple[Update, Weighting, Weighting]], name: str | None) -> None:
    if not pairs:
        found.settled = False
        return
    update, weighting, _ = pairs[0]
    tolerance = max(LEAST, 2 * weighting.tolerance, update.tolerance)
    candidates = list(zip(*(_ratios(own, other) for _, own, other in pairs), strict=True))
    if any(all(abs(ratio - 1) <= tolerance for ratio in ratios) for ratios in candidates):
        return
    found.settled = False
    for ratios in candidates:
        factor = statistics.median(ratios)
        steady = sum(abs(ratio / factor - 1) <= tolerance for ratio in ratios) >= max(
            0.75 * len(ratios), min(2, len(ratios))
        )
        if steady and abs(factor - 1) > tolerance and (len(ratios) > 1 or math.isclose(*_ratios(*pairs[0][1:]))):
            subject = f"the weight of the {name} term" if name else "the gradient"
            site = weighting.terms[0].site if name else update.backwards[0][0].site
            found.causes.append(Cause("gradient_scale", f"{subject} is {times(factor, update)}", update.step, site))
            found.gap = Gap(abs(factor - 1), tolerance)
            return


def _short_window(series: list[tuple[Update, Weighting]], full: int, twin: dict[int, Weighting]) -> Cause | None:
    totals = [weighting.total for update, weighting in series if update.window == full]
    for update, weighting in series:
        if update.window >= full or not totals or not alike(totals, LEAST):
            continue
        share = weighting.total / totals[0]
        if update.step in twin:  # A sum, or a mean over a fixed number, is rightly smaller in the twin too.
            wrong = not math.isclose(weighting.total, twin[update.step].total, rel_tol=0.02)
            wrong &= math.isclose(twin[update.step].total, max(other.total for other in twin.values()), rel_tol=LEAST)
        else:
            wrong = weighting.terms[0].reduction == "mean"
        if wrong and share < 1 - 10 * LEAST:
            return short_window(update, full, share)
    return None


def short_window(update: Update, full: int, share: float) -> Cause:
    evidence = (
        f"the short last window ({update.window} of {full} micro-batches) is weighted as a full one, so its gradient "
        f"is {share:.2f} times the reference's"
    )
    return Cause("uneven_window", evidence, update.step, update.backwards[0][0].site)


def unequal_ranks(updates: Sequence[Update]) -> Cause | None:
    """Each rank's gradient was shrunk by a factor of its own, and that was not to weigh ranks by their counts."""
    for update in updates:
        if intact(update) and not alike(update.path.factors, max(LEAST, 50 * update.tolerance)):
            terms = weightings(update, update.path.factors).values()
            if not (terms and all(weighting.even for weighting in terms)):
                factors = ", ".join(f"{factor:.3g}" for factor in update.path.factors[:4])
                evidence = f"each rank's gradient was rescaled on its own (by {factors}) before the all-reduce"
                return Cause("clip_before_sync", evidence, update.step, update.backwards[0][-1].site)
    return None


def other_threshold(updates: Sequence[Update], twin: Sequence[Update]) -> Cause | None:
    for update, other in zip(updates, twin, strict=False):
        if not (intact(update) and intact(other)):
            continue
        own, meant = update.path.threshold, other.path.threshold
        if own == meant or (own and meant and math.isclose(own, meant, rel_tol=max(LEAST, update.tolerance))):
            continue
        clip, factor = next(iter(update.rows[0].clips), None), other.path.after_clip / update.path.after_clip
        site = clip.site if clip else None
        if own and meant and math.isclose(own * factor, meant, rel_tol=LEAST):
            evidence = f"when it is clipped, the gradient is {times(factor, update)}; it is only divided afterwards"
            return Cause("gradient_scale", evidence, update.step, site, fix="Divide the gradient before the clip.")
        if own and meant and clip and clip.threshold != other.rows[0].clips[0].threshold and _follows_the_norm(twin):
            return None
        describe = [f"clipped at {threshold:.3g}" if threshold else "not clipped" for threshold in (own, meant)]
        evidence = f"the gradient is {describe[0]}, and the twin's is {describe[1]}"
        return Cause("unexplained", evidence, update.step, site, fix="Clip at one threshold in every layout.")
    return None


def _follows_the_norm(updates: Sequence[Update]) -> bool:
    return not alike([update.path.threshold or 0.0 for update in updates if intact(update)], LEAST)
