"""Clips that a script writes by hand. No call gives them away, so they are read from what became of the gradient."""

import math
from collections.abc import Sequence

from sweepgrad.diagnosis import flow
from sweepgrad.diagnosis.update import Update, length
from sweepgrad.diagnosis.verdict import Cause
from sweepgrad.ledger import Ledger


def _kept(update: Update) -> float | None:
    """The share of the gradient's length, in true units, that was left between the last backward and the step."""
    last = update.backwards[0][-1] if update.finite and update.backwards[0] else None
    return length(update.rows[0].gradient) * last.scale / length(last.after) if last and last.after.any() else None


def clip_before_unscale(updates: Sequence[Update], twin: Sequence[Update]) -> Cause | None:
    """The gradient shrinks far more than the twin's, and by no constant factor."""
    pairs = [
        (u, kept / meant) for u, t in zip(updates, twin, strict=False) if (kept := _kept(u)) and (meant := _kept(t))
    ]
    if not pairs or pairs[0][0].rows[0].clips:
        return None
    (update, ratio), shares = pairs[0], [_kept(update) or 0.0 for update, _ in pairs]
    last = update.backwards[0][-1]
    constant = len(shares) > 1 and math.isclose(shares[0], shares[1], rel_tol=1e-4)
    if last.scale <= 2 or constant or ratio > min(last.scale**-0.5, 0.5 / (update.window * update.ranks)):
        return None
    evidence = (
        f"the gradient was cut down by hand while it carried the loss scale of {last.scale:.0f}, to {ratio:.2g} times "
        "what the twin keeps"
    )
    return Cause("clip_before_unscale", evidence, update.step, update.rows[0].site)


def early_clip(update: Update, ledger: Ledger) -> Cause | None:
    """For an update that is known to differ from the twin's. An edit that is linear, such as a mask, would not."""
    for _, _, first, second in flow.handovers(update):
        if not update.rows[0].syncs_by_hand and length(second.before) < 0.999 * length(first.after):
            evidence = "the running sum was cut down by hand between two micro-batches of one update"
            return Cause("clip_each_micro", evidence, update.step, first.site)
    for fact in ledger.facts("hook_clips"):
        evidence = "a hook on the parameters clips each backward's own gradient, before it is summed and reduced"
        return Cause("clip_each_micro" if update.window > 1 else "clip_before_sync", evidence, update.step, fact.site)
    return None
