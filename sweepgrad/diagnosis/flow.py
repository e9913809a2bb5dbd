"""Causes in what happens to the gradient between the backwards and the step: clearing, syncing and clipping."""

import itertools
import math
from collections.abc import Iterator

import numpy as np

from sweepgrad.diagnosis.update import Update, after_last_backward, distance, multiple, real_clips
from sweepgrad.diagnosis.verdict import Cause
from sweepgrad.ledger import Backward, Clip, Mark, Row


def causes(update: Update, meant_threshold: float | None) -> list[Cause]:
    """A clip on every micro-batch also meets unsynced and scaled gradients, but it is one fault."""
    found = [gradients_dropped(update), gradients_not_cleared(update), ranks_not_synced(update)]
    each_micro = clip_each_micro(update)
    found += [each_micro] if each_micro else [clip_before_unscale(update, meant_threshold), clip_before_sync(update)]
    return [cause for cause in found if cause]


def last_clearing(row: Row) -> int:
    """How many of the row's backwards were wiped out before the step."""
    backwards = row.backwards
    held_next = [b.before for b in backwards[1:]] + [row.gradient]
    wiped = [i + 1 for i, b in enumerate(backwards) if b.after.any() and not held_next[i].any()]
    overflowed = row.skipped or not all(np.isfinite(b.after).all() for b in backwards)  # Such a one is rightly dropped.
    return 0 if overflowed else max(wiped, default=0)


def _between(row: Row, first: Backward, second: Backward | None) -> list[Backward | Clip | Mark]:
    rest = list(itertools.dropwhile(lambda event: event is not first, row.events))[1:]
    return list(itertools.takewhile(lambda event: event is not second, rest))


def gradients_dropped(update: Update) -> Cause | None:
    for row in update.rows:
        if lost := last_clearing(row):
            later = _between(row, row.backwards[lost - 1], None)
            site = next((e.site for e in later if isinstance(e, Mark) and e.what == "clear"), None)
            evidence = f"the gradient of {lost} of {len(row.backwards)} micro-batches was cleared before the step"
            return Cause("gradients_dropped", evidence, update.step, site)
    return None


def gradients_not_cleared(update: Update) -> Cause | None:
    for row, backwards in zip(update.rows, update.backwards, strict=True):
        if backwards and backwards[0].before.any() and not last_clearing(row):
            evidence = f"update {update.step} began with an earlier gradient still in .grad"
            return Cause("gradients_not_cleared", evidence, update.step, row.site)
    return None


def ranks_not_synced(update: Update) -> Cause | None:
    if not update.finite:
        return None
    if max(distance(row.gradient, update.rows[0].gradient) for row in update.rows) <= update.tolerance:
        return None
    reduced = update.rows[0].syncs > 0
    why = "the all-reduce did not cover all of the gradient" if reduced else "no all-reduce of the gradient was seen"
    evidence = f"the {update.ranks} ranks stepped with different gradients: {why}"
    return Cause("ranks_not_synced", evidence, update.step, next((b.site for b in update.backwards[0][::-1]), None))


def handovers(update: Update) -> Iterator[tuple[Row, int, Backward, Backward]]:
    """Each place where a rank's running sum passes from one backward to the next, with the backwards done so far."""
    for row, backwards in zip(update.rows, update.backwards, strict=True):
        for done, (first, second) in enumerate(itertools.pairwise(backwards), 1):
            yield row, done, first, second


def clip_each_micro(update: Update) -> Cause | None:
    for row, backwards in zip(update.rows, update.backwards, strict=True):
        final = after_last_backward(row)
        clips = [clip for clip in real_clips(row) if clip.how != "bucket" or update.ranks == 1]
        early = [clip for clip in clips if not any(clip is other for other in final)]
        if early and len(backwards) > 1 and _backward_follows(row, early[0]):
            thresholds = list(dict.fromkeys(f"{clip.threshold / clip.scale:.3g}" for clip in clips))
            growing = " with a threshold that changes" if len(thresholds) > 1 else ""
            evidence = (
                f"the running sum was clipped {len(clips)} times in one update of {len(backwards)} micro-batches"
                f"{growing}, which shrinks the early ones more than the late ones"
            )
            return Cause("clip_each_micro", evidence, update.step, early[0].site)
    for row, done, first, second in handovers(update):
        if update.finite and not _between(row, first, second):
            kept, rest = multiple(second.before, first.after)
            running_mean = math.isclose(kept, done / (done + 1), rel_tol=1e-4)
            if rest <= update.tolerance and 0 < kept < 0.999 and not running_mean:
                evidence = f"the running sum was shrunk to {kept:.0%} between two micro-batches of one update"
                return Cause("clip_each_micro", evidence, update.step, first.site)
    return None


def _backward_follows(row: Row, clip: Clip) -> bool:
    later = itertools.dropwhile(lambda event: event is not clip, row.events)
    return any(event is backward for event in later for backward in row.backwards)


def clip_before_unscale(update: Update, meant: float | None) -> Cause | None:
    for clip in real_clips(update.rows[0]):
        if clip.scale <= 2 or not math.isfinite(clip.norm) or clip.how == "bucket":
            continue
        # With no reference to say what was meant: a threshold that allows for the scale is nowhere near this low.
        if math.isclose(clip.threshold, meant, rel_tol=1e-3) if meant else clip.threshold < 1e-3 * clip.norm:
            evidence = (
                f"the clip met gradients that still carried the loss scale of {clip.scale:.0f}: it saw a norm of "
                f"{clip.norm:.0f} in place of {clip.norm / clip.scale:.3g}"
            )
            return Cause("clip_before_unscale", evidence, update.step, clip.site)
    return None


def clip_before_sync(update: Update) -> Cause | None:
    buckets = [clip for row in update.rows for clip in row.clips if clip.how == "bucket"]
    if buckets:
        evidence = "a communication hook shrank a bucket of the gradient by its own norm, and then reduced it"
        return Cause("clip_before_sync", evidence, update.step, buckets[0].site)
    if not update.finite or ranks_not_synced(update):
        return None
    firsts = [
        next((c for c in after_last_backward(row) if any(c is r for r in real_clips(row))), None) for row in update.rows
    ]
    clips = [clip for clip in firsts if clip]
    seen = [clip.before if clip else np.zeros_like(update.rows[0].gradient) for clip in firsts]
    if not clips or max(distance(sketch, seen[0]) for sketch in seen) <= update.tolerance:
        return None
    norms = ", ".join(f"{clip.norm / clip.scale:.3g}" for clip in clips[:4]) + ", ..." * (len(clips) > 4)
    evidence = f"each rank clipped its own gradient (norms {norms}), and the all-reduce came after"
    return Cause("clip_before_sync", evidence, update.step, clips[0].site)
