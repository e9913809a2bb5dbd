"""The gradient, the clip or the optimizer differs, and no other cause accounts for it."""

import math
from collections.abc import Iterator

from sweepgrad.diagnosis import tolerances, wording
from sweepgrad.diagnosis.evidence import Course, Evidence
from sweepgrad.diagnosis.evidence.comparison import Comparison
from sweepgrad.diagnosis.evidence.sketches import alike
from sweepgrad.diagnosis.evidence.weighting import by_rank, equal_counts
from sweepgrad.diagnosis.verdict import ANY, CLIPS, Cause, Finding
from sweepgrad.ledger import Gap, Ledger, Seen

REPLACED = (
    "fully_shard makes new Parameter objects, so an attribute or a hook that was put on one before is gone, and a list "
    "still holds the old one."
)


def find(evidence: Evidence) -> Iterator[Finding]:
    for course in evidence.courses[:1]:
        if course.twin and course.twin_updates:
            yield from _other_optimizer(course.ledger, course.twin)
            yield from _other_threshold(course)
            yield from _edits(evidence, course)
    for comparison in evidence.suspects[:1]:
        yield _against_the_twin(comparison) if comparison.twin else _in_a_trial(comparison)
    for gap in (fact.value for fact in evidence.cell.facts(Seen.STEP_OF_SHARDS) if fact.value and fact.value.score > 1):
        text = (
            f"given the same gradient, the optimizer moves the shards of {gap.tensor} {wording.share(gap.error)} "
            "otherwise than it moves the whole parameter"
        )
        fix = f"Take norms and means of the DTensor itself, not of its local part, and change it in place. {REPLACED}"
        yield Finding(text, 1, fix=fix, gap=gap, unless=("write_lost",))
    first = evidence.first_gradient
    if first and first.gap.score > 1:
        text = f"at the same weights and examples, the task's own gradient is {first.gap.error:.1%} from one process's"
        yield Finding(text, 1, gap=first.gap, unless=ANY)


def _against_the_twin(comparison: Comparison) -> Finding:
    update, gap, names = comparison.update, comparison.gap, [part.name for part in comparison.out]
    if comparison.shares and (term := equal_counts(update)) and by_rank(term, update):
        text = "ranks with equal counts give their losses different weights"
        return Finding(text, update.step, term.terms[0].site, gap=gap, inferred=True)
    text = f"at the same weights and examples, the gradient is {wording.share(comparison.whole.error)} from the twin's"
    if names:
        text += f", and {wording.share(comparison.out[0].gap.error)} in {names[0]}"
    if 1 < len(names) < len(comparison.parts):
        text += f"; {wording.listed(names[1:])} {'is' if len(names) == 2 else 'are'} out too, and the rest is right"
    if update.edited:
        fix = "Find what changes .grad between the last backward and this step, and let it do the same in every layout."
        return Finding(
            f"{text}; it was edited after the backwards", update.step, update.rows[0].site, fix, gap, inferred=True
        )
    fix = ""
    if comparison.same_code is False:
        fix = (
            "One micro-batch alone already gives another gradient than in one process, so some part of the loss is "
            f"weighted otherwise. Look at the terms that reach {wording.listed(names)}: each must be divided by the "
            "number of micro-batches, and none may depend on the rank."
        )
    return Finding(text, update.step, update.backward_site, fix, gap, inferred=True)


def _in_a_trial(comparison: Comparison) -> Finding:
    step, gap, fix = comparison.update.step, comparison.gap, ""
    if not math.isfinite(gap.error):
        text = "the step's gradient overflowed where the replay's did not"
    elif not comparison.got.any():
        text = "the step's gradient is zero, and the replay's is not"
    elif comparison.threshold is not None and not any(row.clips for row in comparison.update.rows):
        text = "a gradient far above max_norm reached the optimizer unclipped"
        fix = "Clip once, after the all-reduce and before the step."
    else:
        text = (
            f"in {comparison.precision}, with clipping {'on' if comparison.threshold else 'off'}, the gradient is "
            f"{gap.error:.2g} from its replay, where rounding explains {gap.tolerance:.2g}; {comparison.worst.tensor} "
            "is furthest out"
        )
        fix = f"{REPLACED} Look for those first." if comparison.update.rows[0].sharded else ""
    return Finding(text, step, fix=fix, gap=gap, inferred=True)


def _other_optimizer(cell: Ledger, twin: Ledger) -> Iterator[Finding]:
    for own, meant in zip(cell.facts(Seen.OPTIMIZER)[:1], twin.facts(Seen.OPTIMIZER), strict=False):
        if own.value != meant.value:
            text = f"the optimizer is {own.value}, and the twin's {meant.value}"
            yield Finding(text, 1, own.site, "Use the same optimizer settings in every layout.")


def _other_threshold(course: Course) -> Iterator[Finding]:
    follows_the_norm = not alike(
        [u.fit.threshold or 0.0 for u in course.twin_updates if u.intact], tolerances.LEAST_FACTOR
    )
    for update, other in zip(course.updates, course.twin_updates, strict=False):
        if not (update.intact and other.intact and update.fit.unclipped.any()):
            continue
        own, meant = update.fit.threshold, other.fit.threshold
        limit = max(tolerances.LEAST_FACTOR, update.tolerance)
        if own == meant or (own and meant and math.isclose(own, meant, rel_tol=limit)):
            continue
        if not (own and meant and follows_the_norm):
            describe = [f"clipped at {threshold:.3g}" if threshold else "not clipped" for threshold in (own, meant)]
            text = f"the gradient is {describe[0]}, and the twin's is {describe[1]}"
            site = next((clip.site for clip in update.rows[0].clips), None)
            yield Finding(
                text, update.step, site, "Clip at the same norm in every layout.", unless=(*CLIPS, "gradient_scale")
            )
        return


def _edits(evidence: Evidence, course: Course) -> Iterator[Finding]:
    """The gradient at the optimizer is not the sum of the backwards, while the twin's is."""
    edited = next((update for update in course.updates if update.edited), None)
    if edited and not any(u.edited for u in course.twin_updates) and edited.step not in evidence.agreeing_steps:
        text = f"about {edited.fit.residual:.2%} of the optimizer's gradient did not come from the backwards"
        gap = Gap(edited.fit.residual, edited.tolerance)
        yield Finding(text, edited.step, edited.rows[0].site, gap=gap, inferred=True)


CAUSE = Cause(
    id="unexplained",
    kind="bug",
    check="gradient",
    symptom="Any.",
    meaning=__doc__,
    fix="Change one key at a time from the reference to find which one matters, then look for code that depends "
    "on the rank, the world size or the batch's shape, or that edits gradients.",
    find=find,
)
