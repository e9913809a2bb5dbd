"""The running sum is clipped before the update's last backward."""

import math
from collections.abc import Iterator

from sweepgrad.diagnosis.evidence import Evidence
from sweepgrad.diagnosis.evidence.sketches import length, multiple
from sweepgrad.diagnosis.evidence.update import Update, between, real_clips
from sweepgrad.diagnosis.verdict import Cause, Finding
from sweepgrad.ledger import Seen


def find(evidence: Evidence) -> Iterator[Finding]:
    for update, _ in evidence.flows:
        if early := update.clipped_early:
            row, clip = early
            clips = [clip for clip in real_clips(row) if clip.how != "bucket" or update.ranks == 1]
            growing = len({f"{clip.threshold / clip.scale:.3g}" for clip in clips}) > 1
            text = (
                f"the running sum was clipped {len(clips)} times in one update of {len(row.backwards)} micro-batches"
                f"{' with a max_norm that changes' if growing else ''}, which shrinks the early ones more than the "
                "late ones"
            )
            fix = f"{CAUSE.fix} A max_norm that grows with the micro-batches does not make up for it."
            yield Finding(text, update.step, clip.site, fix if growing else "")
        yield from _shrunk(update)
    for comparison in evidence.suspects:
        if comparison.twin and not comparison.explained:
            yield from _by_hand(evidence, comparison.update)


def _shrunk(update: Update) -> Iterator[Finding]:
    for row, done, first, second in update.handovers() if update.finite else ():
        if not between(row, first, second):
            kept, rest = multiple(second.before, first.after)
            running_mean = math.isclose(kept, done / (done + 1), rel_tol=1e-4)
            if rest <= update.tolerance and 0 < kept < 0.999 and not running_mean:
                text = f"the running sum was shrunk to {kept:.0%} between two micro-batches of one update"
                yield Finding(text, update.step, first.site)


def _by_hand(evidence: Evidence, update: Update) -> Iterator[Finding]:
    """For an update that is known to differ from the twin's. An edit that is linear, such as a mask, would not."""
    for _, _, first, second in update.handovers():
        if not update.rows[0].syncs_by_hand and length(second.before) < 0.999 * length(first.after):
            text = "the running sum was cut down by hand between two micro-batches of one update"
            yield Finding(text, update.step, first.site, inferred=True)
    for fact in evidence.cell.facts(Seen.HOOK_CLIPS) if update.window > 1 else ():
        text = "a hook on the parameters clips each backward's own gradient, before it is summed and reduced"
        yield Finding(text, update.step, fact.site, inferred=True)


CAUSE = Cause(
    id="clip_each_micro",
    kind="bug",
    check="step",
    symptom="Results change with `accum_steps` only when clipping is on.",
    meaning=__doc__,
    fix="Clip once per update: after the last backward, just before the optimizer's step.",
    find=find,
)
