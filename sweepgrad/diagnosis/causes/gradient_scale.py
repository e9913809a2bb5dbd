"""The gradient, or that of one loss term or of some parameters, is a multiple of the reference's."""

import math
from collections import defaultdict
from collections.abc import Iterator

from sweepgrad.diagnosis import tolerances, wording
from sweepgrad.diagnosis.causes.scale_advice import advice
from sweepgrad.diagnosis.checks.gradient import OffTheReference, OffTheReplay, OffTheTwin
from sweepgrad.diagnosis.checks.loss_terms import ScaledTerm
from sweepgrad.diagnosis.checks.splitting import NotTheWhole
from sweepgrad.diagnosis.checks.update import OtherThreshold
from sweepgrad.diagnosis.evidence import Evidence
from sweepgrad.diagnosis.evidence.sketches import alike
from sweepgrad.diagnosis.evidence.weighting import equal_despite_counts, weightings
from sweepgrad.diagnosis.findings import ANY, CLIPS, Cause, Finding, inferred
from sweepgrad.ledger import Gap, Seen

GATHER = (
    "Gather with a gradient (torch.distributed.nn.all_gather). With dist.all_gather, a rank's tensors get no gradient "
    "from other ranks' losses, while what is used after the gather gets all of its own."
)


def _of_a_term(evidence: Evidence, term: ScaledTerm) -> Iterator[Finding]:
    scaled = term.scaled
    site, fix = advice(evidence, scaled.factor, scaled.update, "this term" if scaled.term else "the loss")
    # A clip by hand that meets the loss scale also shrinks the gradient by a nearly steady factor.
    unless = () if scaled.update.rows[0].clips else ("clip_before_unscale",)
    yield Finding(term.text, term.step, term.site or site, fix, term.gap, unless)


def _divided_after_the_clip(evidence: Evidence, other: OtherThreshold) -> Iterator[Finding]:
    own, meant = other.update.fit, other.twin.fit
    if not (own.threshold and meant.threshold and own.after_clip):
        return
    factor = meant.after_clip / own.after_clip
    if math.isclose(own.threshold * factor, meant.threshold, rel_tol=tolerances.LEAST_FACTOR):
        text = f"when it is clipped, the gradient is {wording.times(factor, other.update)}; it is only divided later"
        gap = Gap(abs(factor - 1), tolerances.LEAST_FACTOR)
        yield Finding(text, other.step, other.site, "Divide the gradient before the clip.", gap, CLIPS)


def _against_the_twin(evidence: Evidence, off: OffTheTwin) -> Iterator[Finding]:
    found, update = off.found, off.found.update
    if found.factor is not None:
        if update.window >= evidence.courses[0].window or not found.factor:
            yield _as_a_whole(evidence, off, found.factor)
    elif found.factors:
        if not update.edited or any(wording.meanings(factor, update) for factor in found.factors.values()):
            yield _for_some_parameters(evidence, off, found.factors)
    elif found.shares is None and found.off_by_the_weights:
        text = f"the gradient is off by a multiple of the weights: a penalty counts otherwise than in {evidence.twin}"
        fix = "Let the penalty count once in an update, whatever the number of ranks, or use weight_decay."
        if update.window > 1:
            fix = "Divide the penalty by the number of micro-batches, like the rest of the loss, or use weight_decay."
        yield inferred(off, text, fix=fix)
    elif evidence.parting.grows_with_the_batch and not evidence.parting.mixes_at:
        text = (
            f"the gradient is {wording.share(found.gap.error)} from the twin's, and one micro-batch gives another "
            "gradient than a batch of its copies, though no module's output changes: a part of the loss depends on the "
            "batch's size"
        )
        fix = "Make that part a mean over the examples, as the rest is. Look for a sum, or a fixed count as in top-k."
        yield inferred(off, text, fix=fix)


def _as_a_whole(evidence: Evidence, off: OffTheTwin, factor: float) -> Finding:
    update = off.found.update
    text, (site, fix) = f"the gradient is {wording.times(factor, update)}", advice(evidence, factor, update)
    if not fix and off.found.rescaled_by(factor):
        text, site = f"the backwards add up as {evidence.twin}'s do, but at the step {text}", update.rows[0].site
        fix = (
            "Look at what rescales the gradient between the last backward and this step. A clip by hand needs the root "
            "of the sum of squares over all shards, with each element counted once."
        )
    elif fix and evidence.against:
        fix = f"Either command may be the wrong one: an audit of each without --against tells. If it is this one: {fix}"
    return inferred(off, text, site, fix)


def _for_some_parameters(evidence: Evidence, off: OffTheTwin, factors: dict[str, float]) -> Finding:
    update, groups = off.found.update, defaultdict(list)
    for part in off.found.parts:
        groups[float(f"{factors.get(part.name, 1.0):.3g}")].append(part.name)
    right = groups.pop(1.0, [])
    wrong = sorted(groups.items(), key=lambda group: -len(group[1]))[:2] or [(1.0, list(factors))]
    text = "; ".join(f"the gradient of {wording.listed(names)} is {wording.times(f, update)}" for f, names in wrong)
    text += f", while that of {wording.listed(right)} is right" if right else ""
    factor, names = wrong[0]
    site, fix = advice(evidence, factor, update, f"the part of the loss that reaches {wording.listed(names)}")
    gathers = evidence.exact and evidence.exact.fact(Seen.COLLECTIVES)
    if gathers and factor and factor < 1 and wording.RANKS in wording.meanings(factor, update):
        site, fix = update.backward_site, GATHER
    return inferred(off, text, site, fix)


def _in_a_trial(evidence: Evidence, off: OffTheReplay) -> Iterator[Finding]:
    """A clip changes the scale, so it is read with clipping off."""
    comparison = off.found
    update, own, other = comparison.update, evidence.batches, evidence.reference_batches
    uneven = any(map(equal_despite_counts, weightings(update).values()))
    if comparison.threshold is None and update.finite and not uneven and comparison.factor:
        text = f"the gradient is {wording.times(comparison.factor, update)}"
        if own and other and own.clipped != other.clipped:
            text += f"; the clip fired in {own.clipped} updates, and in {other.clipped} of the reference's"
        fix = "Weigh each micro-batch's mean loss by its share of the update, once: loss_norm=count does."
        yield Finding(text, update.step, fix=fix, gap=comparison.gap)


def _summed_in_a_task(evidence: Evidence, apart: NotTheWhole) -> Iterator[Finding]:
    split = apart.split
    if split.fitted and alike([*split.fitted, 1.0], tolerances.LEAST_FACTOR):
        text = f"{wording.term(split.term)} is a sum, not a mean, so its pieces give a fraction of the gradient"
        yield Finding(
            text, split.step, fix="Return the mean from Task.loss, and what it is over from count.", gap=split.gap
        )


def _against_the_reference(evidence: Evidence, off: OffTheReference) -> Iterator[Finding]:
    if off.first.factor is not None:
        fix = "Take the world size out of the task's loss: return a plain mean."
        text = f"the task's own gradient is {wording.times(off.first.factor, off.first.update)}"
        yield Finding(text, 1, fix=fix, gap=off.gap, unless=ANY)


CAUSE = Cause(
    id="gradient_scale",
    kind="bug",
    check="gradient",
    symptom="The loss falls more slowly or blows up; the clip fires always or never. Adam hides most of it.",
    meaning=__doc__,
    fix="Find what multiplies or divides the loss or the gradient only in this layout, and let it depend on "
    "nothing but each micro-batch's share of the update.",
    explains={
        ScaledTerm: _of_a_term,
        OtherThreshold: _divided_after_the_clip,
        OffTheTwin: _against_the_twin,
        OffTheReplay: _in_a_trial,
        NotTheWhole: _summed_in_a_task,
        OffTheReference: _against_the_reference,
    },
    fix_against="Find what multiplies or divides the loss or the gradient in one command alone, such as a sum.",
)
