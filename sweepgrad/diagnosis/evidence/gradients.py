"""Hold a script's gradient against its fed twin's, parameter by parameter."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from sweepgrad.diagnosis import tolerances
from sweepgrad.diagnosis.evidence import samples, windows
from sweepgrad.diagnosis.evidence.comparison import Comparison, Outcome, Part
from sweepgrad.diagnosis.evidence.sketches import alike, distance, length, multiple
from sweepgrad.diagnosis.evidence.update import Update
from sweepgrad.ledger import Fed, Gap, Ledger, Parameters, Replay, Role, Seen, Sketch, Trace

NEGLIGIBLE = 1e-4  # of the whole gradient: a parameter's that is smaller may be nothing but rounding


def by_source(ledger: Ledger | None, overflowed: bool = False) -> dict[int, Update]:
    """A replay's finite updates that ran on the cell's weights and examples, by the cell's update.

    `overflowed` adds those that were not finite though no loss scale was to blame.
    """
    order = ledger.first(Replay) if ledger else None
    if ledger is None or order is None:
        return {}
    sources = {step: step for step in order.compared}
    if order.role != Role.EXACT:
        sources = {fed[0].step: fed[0].source for fed in ledger.across(Fed) if fed[0].source in order.compared}
    updates = [update for update in windows.updates_of(ledger) if update.step in sources and update.window]
    return {sources[u.step]: u for u in updates if u.finite or (overflowed and u.loss_scale <= 1)}


def places(parameters: Parameters, sketch: Sketch) -> list[slice]:
    """A script may add parameters to its optimizer, so an early sketch may hold fewer."""
    return [slice(start, start + parameters.width) for start in range(0, len(sketch), parameters.width)]


def compare(replays: Mapping[str, Ledger]) -> list[Comparison]:
    exact = replays.get(Role.EXACT)
    parameters = exact.first(Parameters) if exact else None
    if exact is None or parameters is None:
        return []
    own, twin, piece, copies = (by_source(replays.get(r)) for r in (Role.EXACT, Role.TWIN, Role.PIECE, Role.COPIES))
    first = [_compare(own[s], twin[s], parameters, {}) for s in own if s in twin and _comparable(own[s], twin[s])]
    found, steady = (_with_floors(first, parameters, replays.get(role)) for role in (Role.AGAIN, Role.STEADY))
    first, found, steady = map(_with_steadiness, (first, found, steady))
    judged = []
    for place, one in enumerate(found or first):
        outcome = _outcome(one, found or first, repeated=bool(found))
        if found and outcome != "agrees" and not one.explained and _left_to_chance(one, exact):
            outcome = "blind"
        if steady and not one.out and _largest(steady[place]) > 0:  # Its floor was no rounding, but a change with time.
            one = steady[place]
            exact_account = one.explained or (one.off_by_the_weights and one.update.step == 1)
            outcome = "differs" if exact_account else "blind"
        alone, copied = piece.get(one.update.step), copies.get(one.update.step)
        growth = length(copied.fit.unclipped - alone.fit.unclipped) if alone and copied else 0.0
        grows = growth > 0.5 * length(one.got - one.expected)
        judged.append(replace(one, outcome=outcome, same_code=_same_code(one, alone), grows_with_the_batch=grows))
    return judged


def _with_steadiness(every: Sequence[Comparison]) -> list[Comparison]:
    ratios = [
        {part.name: multiple(one.got[part.place], one.expected[part.place])[0] for part in one.out} for one in every
    ]
    steady = len(ratios) > 1 and all(own.keys() == ratios[0].keys() for own in ratios)
    steady = steady and all(alike([own[name] for own in ratios], tolerances.LEAST_FACTOR) for name in ratios[0])
    return [replace(one, steady=steady) for one in every]


def _with_floors(first: Sequence[Comparison], parameters: Parameters, again: Ledger | None) -> list[Comparison]:
    """The same comparisons, with limits from a second run of the twin. Empty if that reached none of them."""
    second = by_source(again)
    changes = {
        one.update.step: (one, second[one.update.step].fit.unclipped - one.expected)
        for one in first
        if one.update.step in second and second[one.update.step].fit.unclipped.shape == one.expected.shape
    }
    noise = {
        step: {part.name: length(change[part.place]) / part.size for part in one.parts}
        for step, (one, change) in changes.items()
    }
    if not noise:
        return []
    # An update that the second run did not reach gets the largest noise of the others.
    largest = {name: max(found.get(name, 0.0) for found in noise.values()) for name in parameters.names}
    repeats = all(length(change) < 10 * tolerances.ROUNDING * length(one.expected) for one, change in changes.values())
    return [
        replace(_compare(one.update, one.twin, parameters, noise.get(one.update.step, largest)), repeats=repeats)
        for one in first
        if one.twin
    ]


def _left_to_chance(comparison: Comparison, exact: Ledger) -> bool:
    """Mixup pairs the examples of a batch at random, so no two layouts agree, and one repeat is no floor for that."""
    order, draws = exact.first(Replay), {fact.value for fact in exact.facts(Seen.DRAWS)}
    if order and order.passes and (order.at_the_model or (order.holds_collate and not comparison.repeats)):
        return True  # To join batches that the script has rearranged may itself be what differs.
    rearranged = comparison.twin and sorted(samples.inputs(comparison.update)) != sorted(
        samples.inputs(comparison.twin)
    )
    return bool("before the model" in draws and rearranged) or ("not held" in draws and not comparison.repeats)


def _comparable(update: Update, twin: Update) -> bool:
    """The same weights, as many examples, the same epoch, and something to compare."""
    weights, pieces, whole = update.rows[0].weights, samples.pieces(update), samples.pieces(twin)
    if weights.shape != twin.rows[0].weights.shape or not (pieces and whole):
        return False
    sizes = [[sum(math.prod(p.shape[axis : axis + 1]) for p in some) for axis in (0, 1)] for some in (pieces, whole)]
    as_many = sizes[0][0] == sizes[1][0] or (len(whole[0].shape) > 1 and sizes[0][1] == sizes[1][1])
    same_weights = distance(weights, twin.rows[0].weights) <= tolerances.SAME_WEIGHTS
    last = samples.pieces(update, 0)[-1:] or pieces  # Under Accelerate's dispatch, only rank 0 has a loader.
    same_epoch = last[-1].epoch in (None, whole[-1].epoch) and not windows.is_left_over_from_an_epoch(update)
    return as_many and same_weights and same_epoch and bool(twin.fit.unclipped.any())


def _compare(update: Update, twin: Update, parameters: Parameters, noise: Mapping[str, float]) -> Comparison:
    """`noise`: how far each parameter's gradient moved, relatively, when the twin was run again."""
    got, expected = update.fit.unclipped, twin.fit.unclipped
    rounding = max(tolerances.ROUNDING, 4 * max(row.epsilon for row in update.rows))
    # Where micro-batches cancel, rounding is large against their sum. Measure it against them.
    weight = 0.1 * abs(twin.fit.factors[0]) / update.ranks
    owns = [backward.own * (weight / backward.scale) for rank in update.backwards for backward in rank]
    owns = [own * min(1.0, 10 * length(expected) / (sum(map(length, owns)) or 1.0)) for own in owns]
    whole = max(length(expected), sum(map(length, owns)))
    parts, squares = [], 0.0
    for name, elements, place in zip(parameters.names, parameters.sizes, places(parameters, got), strict=False):
        size = max(length(expected[place]), sum(length(own[place]) for own in owns), 1e-9 * whole)
        error = length(got[place] - expected[place]) / size
        as_noise = tolerances.ROUNDING_OF_THE_WHOLE * whole / size
        limit = rounding + (as_noise if 3 * as_noise > 1 else as_noise / 100)
        limit = limit if error <= limit else max(limit, tolerances.REPEATS * noise.get(name, 0.0))
        parts.append(Part(name, place, elements, size, Gap(error, limit, name)))
        squares += (limit * size) ** 2
    worst = max(parts, key=lambda part: part.gap.score).gap
    gap = Gap(length(got - expected) / whole, math.sqrt(squares) / whole)
    return Comparison(update, got, expected, gap, worst, "unsure", twin, parts)


def _outcome(one: Comparison, every: Sequence[Comparison], repeated: bool) -> Outcome:
    if not one.out:
        whole = math.hypot(*(part.size for part in one.parts))
        loose = (p for p in one.parts if p.gap.tolerance > tolerances.BLIND and p.size > NEGLIGIBLE * whole)
        return "blind" if any(loose) or one.whole.tolerance > tolerances.REPEATS * tolerances.KINK else "agrees"
    if not repeated:
        return "unsure"
    always = set.intersection(*({part.name for part in other.out} for other in every))
    large = sum(_largest(other) > tolerances.KINK for other in every)
    if one.explained or _largest(one) > tolerances.FLIP or (len(every) > 1 and always):
        return "differs"
    if _largest(one) > tolerances.KINK:
        return "differs" if large > 1 else "unsure"
    return "agrees" if any(not other.out for other in every) else "unsure"


def _largest(comparison: Comparison) -> float:
    return max((part.gap.error for part in comparison.out), default=0.0)


def _same_code(comparison: Comparison, piece: Update | None) -> bool | None:
    own = comparison.update.backwards[0][0].own
    if piece is None or piece.own_sums[0].shape != own.shape:
        return None
    whole = math.hypot(*(part.size for part in comparison.parts))
    telling = replace(comparison, parts=[p for p in comparison.parts if p.size > NEGLIGIBLE * whole or p.gap.score > 1])
    return multiple(telling.balanced(own), telling.balanced(piece.own_sums[0]))[1] < 10 * tolerances.ROUNDING


def first_parting(replays: Mapping[str, Ledger]) -> tuple[str, str | None] | None:
    """The first place, with its site, at which one example's values depend on the batch around it."""
    own, other = (replays[role].first(Trace) if role in replays else None for role in (Role.EXACT, Role.TWIN))
    if own is None or other is None:
        return None
    for number, (place, head, meant) in enumerate(zip(own.places, own.heads, other.heads, strict=False)):
        if place != other.places[number]:
            break
        if head.shape == meant.shape and np.isfinite(head).all() and distance(head, meant) > 1e-3:
            return place, own.sites[number]
    return None
