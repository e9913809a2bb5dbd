"""The running sum is clipped before the update's last backward."""

import math
from collections.abc import Iterator

from sweepgrad.diagnosis import tolerances
from sweepgrad.diagnosis.checks.gradient import OffTheTwin
from sweepgrad.diagnosis.checks.step import (
    ClippedEarly,
    Edited,
)
from sweepgrad.diagnosis.evidence import Evidence
from sweepgrad.diagnosis.evidence.sketches import length, multiple
from sweepgrad.diagnosis.evidence.update import Update, between
from sweepgrad.diagnosis.findings import Cause, Finding, as_measured, inferred
from sweepgrad.ledger import Seen

SHRUNK = 1 - tolerances.LEAST_FACTOR


def _called_early(evidence: Evidence, clip: ClippedEarly) -> Iterator[Finding]:
    fix = f"{CAUSE.fix} A max_norm that grows with the micro-batches does not make up for it."
    yield as_measured(clip, fix if clip.growing else "")


def _shrunk(update: Update) -> Iterator[Finding]:
    for row, done, first, second in update.handovers():
        kept, rest = multiple(second.before, first.after)
        running_mean = math.isclose(kept, done / (done + 1), rel_tol=tolerances.ROUNDING)
        if rest <= update.tolerance and 0 < kept < SHRUNK and not (running_mean or between(row, first, second)):
            text = f"the running sum was shrunk to {kept:.0%} between two micro-batches of one update"
            yield Finding(text, update.step, first.site)


def _by_hand(evidence: Evidence, off: OffTheTwin) -> Iterator[Finding]:
    """An edit that is linear, such as a mask, would have left the gradient as the twin's."""
    update = off.found.update
    yield from _shrunk(update)
    if off.found.explained:
        return
    for _, _, first, second in update.handovers():
        if not update.rows[0].syncs_by_hand and length(second.before) < SHRUNK * length(first.after):
            yield inferred(
                off, "the running sum was cut down by hand between two micro-batches of one update", first.site
            )
    if update.window > 1 and (hook := evidence.cell.fact(Seen.HOOK_CLIPS)):
        text = "a hook on the parameters clips each backward's own gradient, before it is summed and reduced"
        yield inferred(off, text, hook.site)


CAUSE = Cause(
    id="clip_each_micro",
    kind="bug",
    check="step",
    symptom="Results change with `accum_steps` only when clipping is on.",
    meaning=__doc__,
    fix="Clip once per update: after the last backward, just before the optimizer's step.",
    explains={ClippedEarly: _called_early, Edited: lambda _, edit: _shrunk(edit.update), OffTheTwin: _by_hand},
)
