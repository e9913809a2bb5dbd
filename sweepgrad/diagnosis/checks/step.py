"""Is the optimizer's gradient the sum of the update's backwards: cleared once, unscaled and then clipped once?"""

from sweepgrad.diagnosis.evidence import Evidence
from sweepgrad.diagnosis.evidence.update import Update
from sweepgrad.diagnosis.verdict import Answer, Remark, unknown
from sweepgrad.ledger import Gap


def check(evidence: Evidence) -> Answer:
    updates = [update for update in evidence.followed if update.finite and update.fit.unclipped.any()]
    if not updates and evidence.courses:
        return unknown("no_usable_gradient", _why_none_is_usable(evidence.courses[0].updates))
    if not updates:
        return Answer("unknown")
    if not evidence.courses:
        return Answer("agrees", "with the clip off and, if there is one, with it firing")
    edited = [update for update in updates if update.edited and update.synced]
    if not edited:
        gap = max((Gap(update.fit.residual, update.tolerance) for update in updates), key=lambda gap: gap.score)
        return Answer("agrees", f"in {len(updates)} updates", gap)
    if evidence.own_reference or any(update.step in evidence.agreeing_steps for update in edited):
        text = "Updates that were not replayed: the script edits its gradients, as its twin does."
        return Answer("agrees", "in the updates that the twin was fed", unjudged=[Remark("edits_like_the_twin", text)])
    return unknown(
        "edits_gradients",
        "The script edits its gradients between the backward and the step, in a way that could not be matched with "
        "one process. Turn that off for the audit.",
    )


def _why_none_is_usable(updates: list[Update]) -> str:
    site = (updates[-1].backward_site or "").partition(" > ")[0]
    subject = f"In {len(updates)} updates the gradient{f' of the backward at {site}' if site else ''}"
    if all(update.finite for update in updates):
        return f"{subject} was always zero, so the script learns nothing. Check that the loss depends on the weights."
    if updates[-1].loss_scale > 1:
        return f"{subject} was never finite. Raise steps, so that the loss scale can settle."
    return f"{subject} was never both finite and other than zero. Check the first weights, the inputs and the loss."
