"""The clip meets gradients that still carry the loss scale."""

import math
from collections.abc import Iterator

from sweepgrad.diagnosis.evidence import Course, Evidence
from sweepgrad.diagnosis.evidence.sketches import length
from sweepgrad.diagnosis.evidence.update import Update, real_clips
from sweepgrad.diagnosis.verdict import Cause, Finding


def find(evidence: Evidence) -> Iterator[Finding]:
    for update, meant in evidence.flows:
        for clip in () if update.clipped_early else real_clips(update.rows[0]):
            if clip.scale <= 2 or not math.isfinite(clip.norm) or clip.how == "bucket":
                continue
            # With no reference to say what was meant: a threshold that allows for the scale is nowhere near this low.
            if math.isclose(clip.threshold, meant, rel_tol=1e-3) if meant else clip.threshold < 1e-3 * clip.norm:
                text = (
                    f"the clip met gradients that still carried the loss scale of {clip.scale:.0f}: it saw a norm of "
                    f"{clip.norm:.0f} in place of {clip.norm / clip.scale:.3g}"
                )
                yield Finding(text, update.step, clip.site)
    for course in evidence.courses[:1]:
        yield from _by_hand(course)


def _kept(update: Update) -> float | None:
    """The share of the gradient's length, in true units, that was left between the last backward and the step."""
    last = update.backwards[0][-1] if update.finite and update.backwards[0] else None
    return length(update.rows[0].gradient) * last.scale / length(last.after) if last and last.after.any() else None


def _by_hand(course: Course) -> Iterator[Finding]:
    """No call gives it away. The gradient shrinks far more than the twin's, and by no constant factor."""
    both = zip(course.updates, course.twin_updates, strict=False)
    pairs = [(u, kept / meant) for u, twin in both if (kept := _kept(u)) and (meant := _kept(twin))]
    if not pairs or pairs[0][0].rows[0].clips:
        return
    (update, ratio), shares = pairs[0], [_kept(update) or 0.0 for update, _ in pairs]
    scale = update.loss_scale
    constant = len(shares) > 1 and math.isclose(shares[0], shares[1], rel_tol=1e-4)
    if scale > 2 and not constant and ratio <= min(scale**-0.5, 0.5 / (update.window * update.ranks)):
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
    find=find,
)
