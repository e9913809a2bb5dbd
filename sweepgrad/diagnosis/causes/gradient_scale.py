"""The gradient, or that of one loss term or of some parameters, is a multiple of the reference's."""

import math
from collections import defaultdict
from collections.abc import Iterator

from sweepgrad.diagnosis import tolerances, wording
from sweepgrad.diagnosis.evidence import Course, Evidence
from sweepgrad.diagnosis.evidence.comparison import Comparison
from sweepgrad.diagnosis.evidence.sketches import alike
from sweepgrad.diagnosis.evidence.update import Update
from sweepgrad.diagnosis.evidence.weighting import equal_despite_counts, weightings
from sweepgrad.diagnosis.verdict import ANY, CLIPS, Cause, Finding
from sweepgrad.ledger import Gap, Seen


def find(evidence: Evidence) -> Iterator[Finding]:
    for course in evidence.courses[:1]:
        yield from _from_the_losses(evidence, course)
        yield from _divided_after_the_clip(course)
    for comparison in evidence.suspects:
        yield from _against_the_twin(evidence, comparison) if comparison.twin else _in_a_trial(evidence, comparison)
    yield from _in_the_task(evidence)


def _from_the_losses(evidence: Evidence, course: Course) -> Iterator[Finding]:
    for scaled in () if _gradient_says_otherwise(evidence, course) else course.weighed.scaled:
        update, term = scaled.update, scaled.term.terms[0] if scaled.term else None
        subject = f"the weight of the {term.key} term" if term else "the gradient"
        site, fix = _advice(evidence, scaled.factor, update, "this term" if term else "the loss")
        text = f"{subject} is {wording.times(scaled.factor, update)}"
        # A clip by hand that meets the loss scale also shrinks the gradient by a nearly steady factor.
        yield Finding(text, update.step, term.site if term else site, fix, scaled.gap, _if_by_hand(update))


def _gradient_says_otherwise(evidence: Evidence, course: Course) -> bool:
    """The whole loss weighs more or less, and yet the backwards add up to no multiple of the twin's, or to the same.

    With cached features, each backward starts from the whole batch's loss and passes through only a part of it.
    """
    every = course.weighed.scaled
    terms = weightings(every[0].update) if every else {}
    if not every or len(every) < len(terms) or not alike([scaled.factor for scaled in every], tolerances.LEAST_FACTOR):
        return False
    for first in evidence.comparisons[:1]:
        if first.outcome == "agrees":
            return _rescaled_by(first, 1.0)
        return first.outcome == "differs" and first.factor is None and first.factors is not None
    return False


def _if_by_hand(update: Update) -> tuple[str, ...]:
    return () if update.rows[0].clips else ("clip_before_unscale",)


def _advice(evidence: Evidence, factor: float, update: Update, subject: str = "the loss") -> tuple[str | None, str]:
    """The line to change and how. A line that applies this very factor is the one to take out."""
    meanings, site = wording.meanings(factor, update), update.backward_site
    seen = evidence.exact.facts(Seen.RESCALED) if evidence.exact else []
    applied = {fact.site or "": fact.value[0] for fact in seen if math.isclose(fact.value[1], factor, rel_tol=1e-3)}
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
    advice = {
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
    return site, " Or: ".join(advice[meaning, factor > 1] for meaning in meanings)


def _which_of_the_two(evidence: Evidence, factor: float, update: Update) -> list[str]:
    """There are as many ranks as micro-batches. A factor that arises in the all-reduce belongs to the ranks."""
    if math.isclose(update.fit.factors[0], factor, rel_tol=0.02) and update.rows[0].syncs_by_hand:
        return [wording.RANKS]
    terms = [term for backward in update.backwards[0] for term in backward.terms]
    means = bool(terms) and all(term.reduction == "mean" for term in terms)
    if means and factor > 1 and all(math.isclose(term.weight, 1, rel_tol=1e-3) for term in terms):
        return [wording.MICRO_BATCHES]
    return [wording.RANKS] if evidence.courses and terms and not means and factor < 1 else []


def _divided_after_the_clip(course: Course) -> Iterator[Finding]:
    for update, other in zip(course.updates, course.twin_updates, strict=False):
        own, meant = update.fit.threshold, other.fit.threshold
        if (
            update.intact
            and other.intact
            and own
            and meant
            and (factor := other.fit.after_clip / update.fit.after_clip)
        ):
            apart = not math.isclose(own, meant, rel_tol=max(tolerances.LEAST_FACTOR, update.tolerance))
            if apart and math.isclose(own * factor, meant, rel_tol=tolerances.LEAST_FACTOR):
                text = f"when it is clipped, the gradient is {wording.times(factor, update)}; it is only divided later"
                site, gap = update.rows[0].clips[0].site, Gap(abs(factor - 1), tolerances.LEAST_FACTOR)
                yield Finding(text, update.step, site, "Divide the gradient before the clip.", gap, CLIPS)
                return


def _against_the_twin(evidence: Evidence, comparison: Comparison) -> Iterator[Finding]:
    update, gap = comparison.update, comparison.gap
    if (factor := comparison.factor) is not None:
        if update.window >= evidence.courses[0].window or not factor:
            text, (site, fix) = f"the gradient is {wording.times(factor, update)}", _advice(evidence, factor, update)
            if not fix and _rescaled_by(comparison, factor):
                text, site = f"the backwards add up as the twin's do, but at the step {text}", update.rows[0].site
                fix = (
                    "Look at what rescales the gradient between the last backward and this step. A clip by hand needs "
                    "the root of the sum of squares over all shards, with each element counted once."
                )
            yield Finding(text, update.step, site, fix, gap, inferred=True)
    elif comparison.factors:
        if not update.edited or any(wording.meanings(factor, update) for factor in comparison.factors.values()):
            yield _for_some_parameters(evidence, comparison, comparison.factors)
    elif comparison.shares is None and comparison.off_by_the_weights:
        text = "the gradient is off by a multiple of the weights: a weight penalty counts otherwise than in the twin"
        fix = "Divide the penalty by the number of micro-batches along with the rest of the loss, or use weight_decay."
        yield Finding(text, update.step, update.backward_site, fix, gap, inferred=True)
    elif comparison.grows_with_the_batch:
        text = (
            f"the gradient is {wording.share(gap.error)} from the twin's, and one micro-batch gives another gradient "
            "than a batch of its copies: a part of the loss grows with the batch's size"
        )
        fix = "Make that part a mean over the examples, as the rest is. Look for a sum, or a fixed count as in top-k."
        yield Finding(text, update.step, update.backward_site, fix, gap, inferred=True)


def _rescaled_by(comparison: Comparison, factor: float) -> bool:
    """Between the backwards and the step, beyond what the twin does there."""
    update, twin = comparison.update, comparison.twin
    if twin is None or not (update.intact and twin.intact):
        return False
    return math.isclose(update.fit.factors[0] / twin.fit.factors[0], factor, rel_tol=0.01)


def _for_some_parameters(evidence: Evidence, comparison: Comparison, factors: dict[str, float]) -> Finding:
    update, groups = comparison.update, defaultdict(list)
    for part in comparison.parts:
        groups[float(f"{factors.get(part.name, 1.0):.3g}")].append(part.name)
    right = groups.pop(1.0, [])
    wrong = sorted(groups.items(), key=lambda group: -len(group[1]))[:2] or [(1.0, list(factors))]
    text = "; ".join(f"the gradient of {wording.listed(names)} is {wording.times(f, update)}" for f, names in wrong)
    text += f", while that of {wording.listed(right)} is right" if right else ""
    factor, names = wrong[0]
    site, fix = _advice(evidence, factor, update, f"the part of the loss that reaches {wording.listed(names)}")
    gathers = evidence.exact and evidence.exact.facts(Seen.COLLECTIVES)
    if gathers and factor and factor < 1 and wording.RANKS in wording.meanings(factor, update):
        site, fix = (
            update.backward_site,
            (
                "Gather with a gradient (torch.distributed.nn.all_gather). With dist.all_gather, a rank's tensors get "
                "no gradient from other ranks' losses, while what is used after the gather gets all of its own."
            ),
        )
    return Finding(text, update.step, site, fix, comparison.gap, inferred=True)


def _in_a_trial(evidence: Evidence, comparison: Comparison) -> Iterator[Finding]:
    """A clip changes the scale, so it is read with clipping off."""
    update, own, other = comparison.update, evidence.batches, evidence.reference_batches
    uneven = any(map(equal_despite_counts, weightings(update).values()))
    if comparison.threshold is None and update.finite and not uneven and comparison.factor:
        text = f"the gradient is {wording.times(comparison.factor, update)}"
        if own and other and own.clipped != other.clipped:
            text += f"; the clip fired in {own.clipped} updates, and in {other.clipped} of the reference's"
        fix = "Weigh each micro-batch's mean loss by its share of the update, once: loss_norm=count does."
        yield Finding(text, update.step, fix=fix, gap=comparison.gap)


def _in_the_task(evidence: Evidence) -> Iterator[Finding]:
    split, first = evidence.split, evidence.first_gradient
    if split and evidence.split_fails and split.fitted and alike([*split.fitted, 1.0], 1e-3):
        text = f"{wording.term(split.term)} is a sum, not a mean, so its pieces give a fraction of the gradient"
        fix = "Return the mean from Task.loss, and what it is over from count."
        yield Finding(text, split.step, fix=fix, gap=split.gap)
    if first and first.factor is not None:
        fix = "Take the world size out of the task's loss: return a plain mean."
        text = f"the task's own gradient is {wording.times(first.factor, first.update)}"
        yield Finding(text, 1, fix=fix, gap=first.gap, unless=ANY)


CAUSE = Cause(
    id="gradient_scale",
    kind="bug",
    check="gradient",
    symptom="The loss falls more slowly or blows up; the clip fires always or never. Adam hides most of it.",
    meaning=__doc__,
    fix="Find what multiplies or divides the loss or the gradient only in this layout, and let it depend on "
    "nothing but each micro-batch's share of the update.",
    find=find,
)
