"""Which line makes a gradient a multiple of the reference's, and what to do about it."""

import math

from sweepgrad.diagnosis import tolerances, wording
from sweepgrad.diagnosis.evidence import Evidence
from sweepgrad.diagnosis.evidence.update import Update
from sweepgrad.ledger import Seen

TRAINER = (
    "The Trainer did not divide, since its model_accepts_loss_kwargs is true: it takes the loss to be divided by "
    "num_items_in_batch already. Do that in compute_loss, or set trainer.model_accepts_loss_kwargs = False."
)


def advice(evidence: Evidence, factor: float, update: Update, subject: str = "the loss") -> tuple[str | None, str]:
    """The line to change and how. A line that applies this very factor is the one to take out."""
    meanings, site = wording.meanings(factor, update), update.backward_site
    seen = evidence.exact.facts(Seen.RESCALED) if evidence.exact else []
    applied = {
        fact.site or "": fact.value[0]
        for fact in seen
        if math.isclose(fact.value[1], factor, rel_tol=tolerances.LEAST_FACTOR)
    }
    own = sorted(applied, key=lambda place: (" > " in place, applied[place] != "gradient"))
    library = next((f" The library does it in {place.partition(' > ')[2]}." for place in own if " > " in place), "")
    if factor == 0:
        return site, "Find where the loss is detached or multiplied by zero, or the gradient cleared, in this layout."
    if wording.LOSS_SCALE in meanings and factor < 1:
        fix = "The gradient is unscaled twice. Take one out: scaler.unscale_ and scaler.step divide by the scale."
        return next(iter(own), site), fix
    if wording.LOSS_SCALE in meanings:
        return update.rows[0].site, "Step with scaler.step(optimizer), which takes the loss scale out of the gradient."
    if own and (factor > 1 or len(own) > 1 or meanings != [wording.MICRO_BATCHES]):
        verb = "multiplication" if factor > 1 else "division"
        done = "it is done twice" if len(own) > 1 else "the reference does without it"
        return own[0], f"Take this {verb} by {max(factor, 1 / factor):.4g} out: {done}.{library}"
    if factor > 1 and wording.MICRO_BATCHES in meanings and evidence.uses("model_accepts_loss_kwargs"):
        return site, TRAINER
    fixes = {
        (wording.MICRO_BATCHES, True): f"Divide {subject} by the number of micro-batches before the backward.",
        (wording.MICRO_BATCHES, False): f"Divide {subject} by the number of micro-batches only once.",
        (wording.RANKS, True): "Take the mean over ranks, not the sum: divide by the world size.",
        (wording.RANKS, False): (
            f"If {subject} is already divided by a count over all ranks, multiply it by the world size: the all-reduce "
            "takes a mean, which divides again."
        ),
        (wording.BOTH, True): f"Divide {subject} by the count of the whole update, over micro-batches and ranks.",
        (wording.BOTH, False): f"Divide {subject} by the update's count once, and multiply it by the world size.",
    }
    if len(meanings) > 1:
        meanings = _which_of_the_two(evidence, factor, update) or meanings
    return site, " Or: ".join(fixes[meaning, factor > 1] for meaning in meanings)


def _which_of_the_two(evidence: Evidence, factor: float, update: Update) -> list[str]:
    """There are as many ranks as micro-batches. A factor that arises in the all-reduce belongs to the ranks."""
    if math.isclose(update.fit.factors[0], factor, rel_tol=tolerances.SAME_FACTOR) and update.rows[0].syncs_by_hand:
        return [wording.RANKS]
    terms = [term for backward in update.backwards[0] for term in backward.terms]
    means = bool(terms) and all(term.reduction == "mean" for term in terms)
    if means and factor > 1 and all(math.isclose(term.weight, 1, rel_tol=tolerances.LEAST_FACTOR) for term in terms):
        return [wording.MICRO_BATCHES]
    return [wording.RANKS] if evidence.courses and terms and not means and factor < 1 else []
