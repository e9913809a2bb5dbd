"""Is the optimizer's gradient the sum of the update's backwards: cleared once, unscaled and then clipped once?

This needs no reference, and covers every update of a script's run.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from sweepgrad.diagnosis import tolerances, wording
from sweepgrad.diagnosis.answers import Answer, Difference, Remark, unknown
from sweepgrad.diagnosis.evidence import Course, Evidence, windows
from sweepgrad.diagnosis.evidence.sketches import alike, distance
from sweepgrad.diagnosis.evidence.update import Update, after_last_backward, between, last_clearing, real_clips
from sweepgrad.diagnosis.evidence.weighting import weightings
from sweepgrad.ledger import Clip, Gap, Mark, Row

A_LOSS_SCALE = 2  # A smaller one changes too little to tell.
ROUNDING_OF_A_FIT = 50  # times that of a sum: fitting a factor for each rank widens it


class NotCleared(Difference):
    pass


@dataclass(frozen=True, kw_only=True)
class ClearedEarly(Difference):
    row: Row


@dataclass(frozen=True, kw_only=True)
class ClippedEarly(Difference):
    """Before the update's last backward."""

    growing: bool  # with a max_norm that changes


class ClippedScaled(Difference):
    pass


class ClippedUnsynced(Difference):
    pass


class ClippedByShard(Difference):
    pass


class RescaledByRank(Difference):
    pass


@dataclass(frozen=True, kw_only=True)
class Edited(Difference):
    """The optimizer's gradient is no weighted sum of the backwards, while the twin's is."""

    update: Update


def differences(evidence: Evidence) -> Iterator[Difference]:
    """The first of each kind."""
    found: dict[type, Difference] = {}
    for update, threshold in evidence.flows:
        for difference in (*_clearing(update), *_clipping(update, threshold)):
            found.setdefault(type(difference), difference)
    yield from found.values()
    if evidence.main:
        yield from _edits(evidence, evidence.main)


def _clearing(update: Update) -> Iterator[Difference]:
    for row, backwards in zip(update.rows, update.backwards, strict=True):
        lost = last_clearing(row)
        if backwards and backwards[0].before.any() and not lost:
            yield NotCleared(
                f"update {update.step} began with an earlier gradient still in .grad", update.step, row.site
            )
        if lost and not (windows.is_left_over_from_an_epoch(update) or update.never_reduced):
            later = between(row, backwards[lost - 1], None)
            site = next((event.site for event in later if isinstance(event, Mark) and event.what == "clear"), None)
            text = f"the gradient of {lost} of {len(backwards)} micro-batches was cleared before the step"
            yield ClearedEarly(text, update.step, site, row=row)


def _clipping(update: Update, meant: float | None) -> Iterator[Difference]:
    """A clip must meet the update's whole gradient, in true units, and take the norm of all of it."""
    if update.clipped_early:  # It then meets scaled and unsynced gradients too, but that is one fault.
        yield _clipped_early(update, *update.clipped_early)
        return
    for clip in real_clips(update.rows[0]):
        if _carries_the_loss_scale(clip, meant):
            text = (
                f"the clip met gradients that still carried the loss scale of {clip.scale:.0f}: it saw a norm of "
                f"{clip.norm:.0f} in place of {clip.norm / clip.scale:.3g}"
            )
            yield ClippedScaled(text, update.step, clip.site)
    if bucket := next((clip for row in update.rows for clip in row.clips if clip.how == "bucket"), None):
        text = "a communication hook shrank a bucket of the gradient by its own norm, and then reduced it"
        yield ClippedUnsynced(text, update.step, bucket.site)
    if update.finite:
        yield from _clipping_across_ranks(update)


def _clipped_early(update: Update, row: Row, first: Clip) -> Difference:
    clips = [clip for clip in real_clips(row) if clip.how != "bucket" or update.ranks == 1]
    growing = not alike([clip.threshold / clip.scale for clip in clips], tolerances.LEAST_FACTOR)
    text = (
        f"the running sum was clipped {len(clips)} times in one update of {len(row.backwards)} micro-batches"
        f"{' with a max_norm that changes' if growing else ''}, which shrinks the early ones more than the late ones"
    )
    return ClippedEarly(text, update.step, first.site, growing=growing)


def _carries_the_loss_scale(clip: Clip, meant: float | None) -> bool:
    """And its threshold does not allow for that. One that does is nowhere near a thousandth of the norm."""
    if clip.scale <= A_LOSS_SCALE or not math.isfinite(clip.norm) or clip.how == "bucket":
        return False
    if meant:
        return math.isclose(clip.threshold, meant, rel_tol=tolerances.LEAST_FACTOR)
    return clip.threshold < tolerances.LEAST_FACTOR * clip.norm


def _clipping_across_ranks(update: Update) -> Iterator[Difference]:
    firsts = [_first_final_clip(row) for row in update.rows]
    clips = [clip for clip in firsts if clip]
    if not clips:
        return
    norms = [clip.norm / clip.scale for clip in clips]
    listed = wording.listed([f"{norm:.3g}" for norm in norms])
    seen = [clip.before if clip else np.zeros_like(update.gradient) for clip in firsts]
    if len(clips) < update.ranks and not update.synced:
        return  # Some ranks do not clip, and the ranks check sees what comes of that.
    if max(distance(sketch, seen[0]) for sketch in seen) > update.tolerance:
        text = f"each rank clipped its own gradient (norms {listed}), and the ranks' were put together only after that"
        yield ClippedUnsynced(text, update.step, clips[0].site)
    elif update.rows[0].sharded and clips[0].how == "norm" and not alike(norms, tolerances.LEAST_FACTOR):
        text = f"each rank clipped its shard by that shard's own norm ({listed}), and not by the whole's"
        yield ClippedByShard(text, update.step, clips[0].site)


def _first_final_clip(row: Row) -> Clip | None:
    real = real_clips(row)
    return next((clip for clip in after_last_backward(row) if any(clip is other for other in real)), None)


def _edits(evidence: Evidence, course: Course) -> Iterator[Difference]:
    """Where a replay has shown the outcome to be the twin's, the way there does not matter."""
    edited = next((update for update in course.updates if update.edited), None)
    twin_is_plain = course.twin_updates and not any(update.edited for update in course.twin_updates)
    if edited and twin_is_plain and edited.step not in evidence.agreeing_steps:
        text = f"about {edited.fit.residual:.2%} of the optimizer's gradient did not come from the backwards"
        yield Edited(text, edited.step, edited.rows[0].site, Gap(edited.fit.residual, edited.tolerance), update=edited)
    rescaled = next(filter(_is_rescaled_by_rank, course.updates), None)
    if rescaled and rescaled.step not in evidence.agreeing_steps:
        factors = wording.listed([f"{factor:.3g}" for factor in rescaled.fit.factors])
        text = f"each rank's gradient was rescaled on its own (by {factors}) before the all-reduce"
        yield RescaledByRank(text, rescaled.step, rescaled.backwards[0][-1].site)


def _is_rescaled_by_rank(update: Update) -> bool:
    """And not so as to weigh the ranks by their counts."""
    limit = max(tolerances.LEAST_FACTOR, ROUNDING_OF_A_FIT * update.tolerance)
    if not (update.intact and update.synced) or alike(update.fit.factors, limit):
        return False
    terms = weightings(update, update.fit.factors).values()
    return not (terms and all(weighting.even for weighting in terms))


def otherwise(evidence: Evidence) -> Answer:
    every = evidence.main.updates if evidence.main else [found.update for found in evidence.comparisons]
    updates = [update for update in every if update.finite and update.fit.unclipped.any()]
    if not evidence.main:
        return (
            Answer("agrees", "with the clip off and, if there is one, with it firing") if updates else Answer("unknown")
        )
    if not updates:
        return unknown("no_usable_gradient", _why_none_is_usable(every))
    edited = [update for update in updates if update.edited]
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
