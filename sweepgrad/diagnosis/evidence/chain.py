"""Hold each arrow of a script's updates against the reference's, which was given what lies to the left of it:

    weights, examples -> gradient -> clipped gradient -> next weights

Nothing here knows what kind of run the reference is.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from sweepgrad.diagnosis import tolerances
from sweepgrad.diagnosis.evidence import samples, windows
from sweepgrad.diagnosis.evidence.compare import Compared, Tensors, compare, look_again
from sweepgrad.diagnosis.evidence.comparison import Comparison
from sweepgrad.diagnosis.evidence.sketches import distance, length
from sweepgrad.diagnosis.evidence.update import Update
from sweepgrad.ledger import Fed, Ledger, Parameters, Replay, Role, Seen, Sketch

CANCELLING = 0.1  # Where micro-batches cancel, rounding is measured against this share of their own gradients.


@dataclass(frozen=True)
class Chain:
    """Each list has a comparison for each update in which that arrow could be compared."""

    gradients: list[Comparison] = field(default_factory=list)
    clipped: list[Comparison] = field(default_factory=list)
    moves: list[Comparison] = field(default_factory=list)
    not_finite: Update | None = None  # the first whose gradient is not, while the reference's is
    made_up_for: float = 1.0  # a factor on the gradient that the learning rate takes out again


def of_replays(replays: Mapping[str, Ledger]) -> Chain:
    exact, twin = replays.get(Role.EXACT), replays.get(Role.TWIN)
    if exact is None or twin is None:
        return Chain()
    first = between(exact, twin)
    if factor := factor_against_the_rate(first):
        outcome = between(exact, replays.get(Role.OWN_STEPS), factor)
        if outcome.moves and all(one.outcome == "agrees" for one in (*outcome.gradients, *outcome.moves)):
            return replace(outcome, made_up_for=factor)
    second = between(replays.get(Role.EXACT_AGAIN), replays.get(Role.TWIN_AGAIN))
    again = {one.step: one for one in second.gradients}
    gradients = look_again(first.gradients, again)
    moves = look_again(first.moves, {one.step: one for one in second.moves})
    fed = fed_until(twin)
    for place, one in enumerate(gradients):
        unexplained = one.outcome == "differs" and not one.explained and not _was_edited(one)
        if unexplained and (one.step > fed or _left_to_chance(one, again.get(one.step), exact)):
            gradients[place] = replace(one, outcome="blind")
    tensors = tensors_of(exact)
    right = [one for one in gradients if one.outcome == "agrees" and not one.update.by_hand]
    clipped = [_clipped(one, one.twin, tensors) for one in right if one.twin and tensors]
    return Chain(gradients, clipped, moves, _first_not_finite(exact, twin))


def factor_against_the_rate(chain: Chain) -> float | None:
    """The gradient is a multiple of the reference's, and the learning rate as many times smaller."""
    first = chain.gradients[0] if chain.gradients else None
    if not (first and first.twin and first.out and first.factor):
        return None
    rates = [
        (max(one.update.rows[0].lr), max(one.twin.rows[0].lr))
        for one in chain.gradients
        if one.twin and one.update.rows[0].lr and one.twin.rows[0].lr
    ]
    cancel = all(math.isclose(own * first.factor, meant, rel_tol=tolerances.LEAST_FACTOR) for own, meant in rates)
    own, meant = max(rates, default=(0.0, 0.0))
    return meant / own if cancel and own else None


def between(own: Ledger | None, reference: Ledger | None, factor: float = 1.0) -> Chain:
    """One look at the gradients and the moves. A gap that chance could have made is left open.

    `factor`: by which the gradient is meant to be larger than the reference's.
    """
    tensors = tensors_of(own)
    if tensors is None:
        return Chain()
    updates, others = fed_updates(own), fed_updates(reference)
    chain, in_step = Chain(), _in_step_until(own, reference)
    for step in sorted(updates.keys() & others.keys()):
        update, other = updates[step], others[step]
        if not _on_the_same_examples(update, other):
            continue
        gradient = (
            _gradient(update, other, tensors, factor, step <= in_step) if _at_the_same_weights(update, other) else None
        )
        if gradient:
            chain.gradients.append(gradient)
        if step <= in_step and (move := _move(update, other, tensors, gradient)):
            chain.moves.append(move)
    return chain


def _first_not_finite(own: Ledger, reference: Ledger) -> Update | None:
    """With a loss scale, an overflow is part of the method."""
    others = fed_updates(reference)
    for step, update in fed_updates(own, overflowed=True).items():
        if step in others and not np.isfinite(update.gradient).all() and _at_the_same_weights(update, others[step]):
            return update
    return None


def tensors_of(ledger: Ledger | None) -> Tensors | None:
    found = ledger.first(Parameters) if ledger else None
    return Tensors(found.names, found.sizes, found.width) if found else None


def fed_updates(ledger: Ledger | None, overflowed: bool = False) -> dict[int, Update]:
    """A replay's finite updates that ran on the cell's weights and examples, by number.

    `overflowed` adds those that were not finite though no loss scale was to blame.
    """
    order = ledger.first(Replay) if ledger else None
    if ledger is None or order is None:
        return {}
    steps = set(order.compared)
    if order.role != Role.EXACT:
        steps.intersection_update(*({fed.step for fed in ledger.of(Fed, rank)} for rank in range(ledger.world_size)))
    updates = [update for update in windows.updates_of(ledger) if update.step in steps and update.window]
    return {u.step: u for u in updates if u.finite or (overflowed and u.loss_scale <= 1)}


def fed_until(ledger: Ledger) -> int:
    """Up to this update it has had all of the cell's. After a gap, its own variables may hold other state."""
    order, fed = ledger.first(Replay), {entry.step for entry in ledger.of(Fed)}
    steps = range(1, order.consecutive + 1 if order else 1)
    return next((step - 1 for step in steps if step not in fed), len(steps))


def _in_step_until(own: Ledger | None, reference: Ledger | None) -> int:
    """Up to this update, both optimizers have had the same gradients, and so have the same state."""
    fed, done = fed_updates(reference), 0
    for update, other in zip(windows.updates_of(own), windows.updates_of(reference), strict=False):
        alike = other.rows[0].given_the_gradient or other.step in fed
        if not (alike and update.finite and other.finite and update.step == other.step == done + 1):
            break
        done += 1
    return done


def _on_the_same_examples(update: Update, other: Update) -> bool:
    """As many, and of the same epoch."""
    pieces, whole = samples.pieces(update), samples.pieces(other)
    if not (pieces and whole):
        return False
    sizes = [[sum(math.prod(p.shape[axis : axis + 1]) for p in some) for axis in (0, 1)] for some in (pieces, whole)]
    as_many = sizes[0][0] == sizes[1][0] or (len(whole[0].shape) > 1 and sizes[0][1] == sizes[1][1])
    last = samples.pieces(update, 0)[-1:] or pieces  # Under Accelerate's dispatch, only rank 0 has a loader.
    same_epoch = len({last[-1].epoch, whole[-1].epoch} - {None}) <= 1
    return as_many and same_epoch and not windows.is_left_over_from_an_epoch(update)


def _at_the_same_weights(update: Update, other: Update) -> bool:
    return _same([row.weights for row in (*update.rows, *other.rows)]) and bool(other.fit.unclipped.any())


def _same(weights: list[Sketch | None]) -> bool:
    first = weights[0]
    return first is not None and all(
        own is not None and own.shape == first.shape and distance(own, first) <= tolerances.SAME_WEIGHTS
        for own in weights
    )


def _with(compared: Compared, update: Update, other: Update) -> Comparison:
    fields = {name: getattr(compared, name) for name in Compared.__dataclass_fields__}
    return Comparison(**fields, update=update, twin=other)


def _gradient(update: Update, other: Update, tensors: Tensors, factor: float, move_is_compared: bool) -> Comparison:
    """Before the clip. Where the step itself may rescale the gradient, that factor is left for the move to judge."""
    found = _unclipped(update, other, tensors, 1 / factor)
    if found.out and update.by_hand and move_is_compared and found.factor:
        found = _unclipped(update, other, tensors, 1 / found.factor)
    elif not update.synced and tolerances.is_a_sum_over(update.ranks, length(found.got) / length(found.expected)):
        found = _unclipped(update, other, tensors, update.ranks)
    certain = found.out and (found.is_a_multiple or found.shares or _was_edited(found))
    return replace(found, outcome="differs") if certain else found


def _was_edited(found: Comparison) -> bool:
    """The gradient is not the sum of its backwards, and the reference's is."""
    return found.update.edited and found.twin is not None and not found.twin.edited


def _unclipped(update: Update, other: Update, tensors: Tensors, factor: float) -> Comparison:
    got, expected = update.fit.unclipped * factor, other.fit.unclipped
    owns = sum(tensors.lengths(backward.own / backward.scale) for rank in update.backwards for backward in rank)
    least = np.asarray(owns) * CANCELLING * abs(other.fit.factors[0]) / update.ranks
    least *= min(1.0, length(expected) / (length(least) or 1.0))  # A clip by hand may have shrunk the sum.
    sizes = np.maximum(tensors.lengths(expected), least)
    rounding = tolerances.ROUNDING_OF_THE_WHOLE * length(sizes)
    noise = np.where(sizes < tolerances.ALL_NOISE * rounding, rounding, rounding * tolerances.NOISE_OF_THE_REST)
    limit = max(tolerances.ROUNDING, tolerances.EPSILONS_OF_A_SUM * max(row.epsilon for row in update.rows))
    return _with(compare(update.step, got, expected, tensors, limit, noise, least), update, other)


def _clipped(gradient: Comparison, other: Update, tensors: Tensors) -> Comparison:
    """What the optimizer got. A clip never widens a gap, so the gradient's own limits hold here too."""
    update = gradient.update
    got = update.gradient * length(gradient.got) / (length(update.fit.unclipped) or 1.0)  # as a mean, or as a sum
    kept = length(other.gradient) / length(gradient.expected)
    noise = np.array([part.size * max(kept * part.gap.tolerance, 2 * part.gap.error) for part in gradient.parts])
    limit = tolerances.ROUNDING + gradient.whole.tolerance
    found = _with(compare(update.step, got, other.gradient, tensors, limit, noise), update, other)
    return replace(found, outcome="differs") if found.out else found


def _move(update: Update, other: Update, tensors: Tensors, gradient: Comparison | None) -> Comparison | None:
    """From one update's first forward to the next one's. None if they did not begin alike, or the ranks parted."""
    own, meant = update.rows[0], other.rows[0]
    rows = (*update.rows, meant)
    went_on = all(row.ended is not None for row in rows)  # Or else the script ended, and only the step was seen.
    *ends, meant_end = (row.ended if went_on else row.stepped for row in rows)
    if own.begun is None or meant.begun is None or ends[0] is None or meant_end is None:
        return None
    if not (_same([own.begun, meant.begun]) and _same(ends) and own.begun.shape == ends[0].shape == meant_end.shape):
        return None
    got, expected = ends[0] - own.begun, meant_end - meant.begun
    noise = tolerances.ROUNDING_OF_A_WEIGHT * tensors.lengths(own.begun)
    if not meant.given_the_gradient:  # Adam moves a parameter by whole steps even if its gradient is only rounding.
        if gradient is None or (gradient.out and not update.by_hand):
            return None
        unsure = np.array([part.gap.tolerance > tolerances.BLIND for part in gradient.parts])
        noise += unsure * (tensors.lengths(got) + tensors.lengths(expected))
    compared = compare(update.step, got, expected, tensors, tolerances.ROUNDING, noise, tensors.lengths(got))
    found = _with(compared, update, other)
    return replace(found, outcome="differs") if found.is_a_multiple else found


def _left_to_chance(comparison: Comparison, again: Comparison | None, exact: Ledger) -> bool:
    """Mixup pairs a batch's examples at random, so no two layouts agree. Its draws may be the same in both looks."""
    order, draws = exact.first(Replay), {fact.value for fact in exact.facts(Seen.DRAWS)}
    if order and order.passes and order.at_the_model:
        return True  # To join batches that the script has rearranged may itself be what differs.
    if "not held" in draws and again and distance(comparison.expected, again.expected) > tolerances.KINK:
        return True
    inputs = [sorted(samples.inputs(update)) for update in (comparison.update, comparison.twin) if update]
    return "before the model" in draws and inputs[0] != inputs[1]
