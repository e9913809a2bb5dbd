"""What is worth knowing about a script, and is no fault."""

from collections.abc import Sequence

from sweepgrad.diagnosis import samples
from sweepgrad.diagnosis.update import Update, real_clips
from sweepgrad.diagnosis.verdict import Verdict


def take(verdict: Verdict, updates: Sequence[Update], twin: Sequence[Update]) -> None:
    first = updates[0]
    if first.ranks > 1:
        _note_slow_syncing(verdict, max(updates, key=lambda update: update.window))
        states = [[piece.random_state for piece in samples.pieces(first, rank)[:1]] for rank in range(first.ranks)]
        if any(states[0]) and states.count(states[0]) == first.ranks:
            verdict.note(
                "same_dropout_masks",
                "All ranks draw the same dropout masks. Seed with seed + rank once the model is built.",
            )
    if skipped := sum(update.rows[0].skipped for update in updates):
        verdict.note("skipped_steps", f"{skipped} of {len(updates)} steps were skipped for an overflow.")
    if twin and len(updates) != len(twin) and not verdict.causes:
        verdict.note("number_of_updates", f"The script made {len(updates)} updates, and its twin {len(twin)}.")
    clips = [real_clips(update.rows[0]) for update in updates]
    fired = sum(any(clip.norm > clip.threshold for clip in row) for row in clips)
    for cause in verdict.causes:
        if cause.id.startswith("clip_") and any(clips):
            cause.evidence += f"; the clip fired in {fired} of {len(clips)} updates"


def _note_slow_syncing(verdict: Verdict, update: Update) -> None:
    backwards = update.backwards[0]
    if any(backward.synced and backward.inside_no_sync for backward in backwards):
        verdict.note(
            "no_sync_around_backward",
            "no_sync() covers the backward alone, so every micro-batch still syncs. That is correct but slow: "
            f"put the forward inside it too ({backwards[0].site}).",
            about=str(backwards[0].site),
        )
    elif update.rows[0].syncs >= len(backwards) > 1:
        verdict.note(
            "syncs_every_micro_batch",
            "Gradients are synced on every micro-batch. That is correct but slow: only the last one needs it.",
        )
