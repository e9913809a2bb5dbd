"""The clip meets gradients that still carry the loss scale."""

import math
from collections.abc import Iterator

from sweepgrad.diagnosis import tolerances
from sweepgrad.diagnosis.answers import Difference
from sweepgrad.diagnosis.checks.gradient import OffTheTwin
from sweepgrad.diagnosis.checks.loss_terms import ScaledTerm
from sweepgrad.diagnosis.checks.step import (
    A_LOSS_SCALE,
    ClippedScaled,
)
from sweepgrad.diagnosis.evidence import Evidence
from sweepgrad.diagnosis.evidence.sketches import length
from sweepgrad.diagnosis.evidence.update import Update
from sweepgrad.diagnosis.findings import Cause, Finding, plainly


def _kept(update: Update) -> float | None:
    """The share of the gradient's length, in true units, that was left between the last backward and the step."""
    last = update.backwards[0][-1] if update.finite and update.backwards[0] else None
    return length(update.rows[0].gradient) * last.scale / length(last.after) if last and last.after.any() else None


def _by_hand(evidence: Evidence, _: Difference) -> Iterator[Finding]:
    """No call gives it away. The gradient shrinks far more than the twin's, and by no constant factor."""
    both = zip(evidence.courses[0].updates, evidence.courses[0].twin_updates, strict=False)
    pairs = [(u, kept / meant) for u, twin in both if (kept := _kept(u)) and (meant := _kept(twin))]
    if not pairs or pairs[0][0].rows[0].clips:
        return
    (update, ratio), shares = pairs[0], [_kept(update) or 0.0 for update, _ in pairs]
    scale = update.loss_scale
    constant = len(shares) > 1 and math.isclose(shares[0], shares[1], rel_tol=tolerances.ROUNDING)
    beyond_a_division = 1 / (2 * update.window * update.ranks)
    if scale > A_LOSS_SCALE and not constant and ratio <= min(1 / math.sqrt(scale), beyond_a_division):
        text = (
            f"the gradient was cut down by hand while it carried the loss scale of {scale:.0f}, to {ratio:.2g} times "
            "what the twin keeps"
        )
        yield Finding(text, update.step, update.rows[0].site)


CAUSE = Cause(
    id="clip_before_unscale",
    kind="bug",
    check="step",
    symptom="fp16 barely learns.",
    meaning=__doc__,
    fix="Call scaler.unscale_(optimizer) before the clip.",
    explains={ClippedScaled: plainly(), OffTheTwin: _by_hand, ScaledTerm: _by_hand},
)
