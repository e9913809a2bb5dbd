"""Each rank clips its own gradient, and the all-reduce comes after."""

from collections.abc import Iterator

import numpy as np

from sweepgrad.diagnosis import tolerances, wording
from sweepgrad.diagnosis.evidence import Course, Evidence
from sweepgrad.diagnosis.evidence.sketches import alike, distance, multiple
from sweepgrad.diagnosis.evidence.update import Update, after_last_backward, real_clips
from sweepgrad.diagnosis.evidence.weighting import weightings
from sweepgrad.diagnosis.verdict import Cause, Finding
from sweepgrad.ledger import Seen


def find(evidence: Evidence) -> Iterator[Finding]:
    for update, _ in evidence.flows:
        if not update.clipped_early:  # That also meets unsynced gradients, but it is one fault.
            yield from _in_a_bucket(update)
            yield from _on_each_rank(update)
    for course in evidence.courses[:1]:
        yield from _by_hand(evidence, course)
    for comparison in evidence.suspects:
        for fact in evidence.cell.facts(Seen.HOOK_CLIPS) if comparison.update.window == 1 else ():
            text = "a hook on the parameters clips each rank's own gradient, before it is reduced"
            yield Finding(text, comparison.update.step, fact.site, inferred=True)


def _in_a_bucket(update: Update) -> Iterator[Finding]:
    for clip in (clip for row in update.rows for clip in row.clips if clip.how == "bucket"):
        text = "a communication hook shrank a bucket of the gradient by its own norm, and then reduced it"
        yield Finding(text, update.step, clip.site)


def _on_each_rank(update: Update) -> Iterator[Finding]:
    if not (update.finite and update.synced):
        return
    firsts = [
        next((c for c in after_last_backward(row) if any(c is r for r in real_clips(row))), None) for row in update.rows
    ]
    clips = [clip for clip in firsts if clip]
    seen = [clip.before if clip else np.zeros_like(update.rows[0].gradient) for clip in firsts]
    if clips and max(distance(sketch, seen[0]) for sketch in seen) > update.tolerance:
        norms = wording.listed([f"{clip.norm / clip.scale:.3g}" for clip in clips])
        text = f"each rank clipped its own gradient (norms {norms}), and the all-reduce came after"
        yield Finding(text, update.step, clips[0].site)
    for clip in clips if update.rows[0].sharded and update.ranks == 1 else ():
        if clip.how == "norm" and multiple(clip.after, clip.before)[1] > update.tolerance:
            text = "the clip met only the part of the gradient that had not yet been reduced to the shards"
            yield Finding(text, update.step, clip.site, inferred=True)


def _by_hand(evidence: Evidence, course: Course) -> Iterator[Finding]:
    """Each rank's gradient was shrunk by a factor of its own, and that was not to weigh ranks by their counts."""
    for update in course.updates:
        if update.intact and not alike(update.fit.factors, max(tolerances.LEAST_FACTOR, 50 * update.tolerance)):
            terms = weightings(update, update.fit.factors).values()
            if not (terms and all(weighting.even for weighting in terms)):
                if update.step not in evidence.agreeing_steps:
                    factors = wording.listed([f"{factor:.3g}" for factor in update.fit.factors])
                    text = f"each rank's gradient was rescaled on its own (by {factors}) before the all-reduce"
                    unless = ("clip_before_unscale", "clip_each_micro", "ranks_not_synced")
                    yield Finding(text, update.step, update.backwards[0][-1].site, unless=unless)
                return


CAUSE = Cause(
    id="clip_before_sync",
    kind="recipe",
    check="step",
    symptom="Results change with the world size only when clipping is on.",
    meaning=__doc__,
    fix="Clip after the all-reduce to match one process. Keep it only if clipping each rank's own gradient is meant.",
    find=find,
)
