"""Each rank clips its own gradient, and the all-reduce comes after."""

from collections.abc import Iterator

from sweepgrad.diagnosis.checks.gradient import OffTheReplay, OffTheTwin
from sweepgrad.diagnosis.checks.step import ClippedUnsynced, RescaledByRank
from sweepgrad.diagnosis.evidence import Evidence
from sweepgrad.diagnosis.evidence.sketches import multiple
from sweepgrad.diagnosis.evidence.update import after_last_backward
from sweepgrad.diagnosis.findings import Cause, Finding, inferred, plainly
from sweepgrad.ledger import Seen


def _in_a_hook(evidence: Evidence, off: OffTheTwin) -> Iterator[Finding]:
    if off.found.update.window == 1 and (hook := evidence.cell.fact(Seen.HOOK_CLIPS)):
        yield inferred(off, "a hook on the parameters clips each rank's own gradient, before it is reduced", hook.site)


def _before_the_shards(evidence: Evidence, off: OffTheReplay) -> Iterator[Finding]:
    update = off.found.update
    if not (update.finite and update.rows[0].sharded and update.ranks == 1):
        return
    for clip in after_last_backward(update.rows[0]):
        if clip.how == "norm" and multiple(clip.after, clip.before)[1] > update.tolerance:
            text = "the clip met only the part of the gradient that had not yet been reduced to the shards"
            yield inferred(off, text, clip.site)


CAUSE = Cause(
    id="clip_before_sync",
    kind="recipe",
    check="step",
    symptom="Results change with the world size only when clipping is on.",
    meaning=__doc__,
    fix="Clip after the all-reduce to match one process. Keep it only if clipping each rank's own gradient is meant.",
    explains={
        ClippedUnsynced: plainly(unless=("ranks_not_synced",)),
        RescaledByRank: plainly(unless=("clip_before_unscale", "clip_each_micro", "ranks_not_synced")),
        OffTheTwin: _in_a_hook,
        OffTheReplay: _before_the_shards,
    },
)
