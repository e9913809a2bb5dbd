"""The gradient is sharded, and each rank clips its part by that part's own norm."""

from collections.abc import Iterator

from sweepgrad.diagnosis import tolerances, wording
from sweepgrad.diagnosis.evidence import Evidence
from sweepgrad.diagnosis.evidence.sketches import alike, distance
from sweepgrad.diagnosis.evidence.update import real_clips
from sweepgrad.diagnosis.verdict import Cause, Finding


def find(evidence: Evidence) -> Iterator[Finding]:
    for update, _ in evidence.flows:
        if update.rows[0].sharded and update.finite and update.synced:
            for clips in zip(*map(real_clips, update.rows), strict=False):
                norms = [clip.norm / clip.scale for clip in clips]
                reduced = all(distance(clip.before, clips[0].before) <= update.tolerance for clip in clips)
                if clips[0].how == "norm" and reduced and not alike(norms, tolerances.LEAST_FACTOR):
                    listed = wording.listed([f"{norm:.3g}" for norm in norms])
                    text = f"each rank clipped its shard by that shard's own norm ({listed}), and not by the whole's"
                    yield Finding(text, update.step, clips[0].site)
                    return


CAUSE = Cause(
    id="clip_of_a_shard",
    kind="bug",
    check="step",
    symptom="Under FSDP, the logged gradient norm falls as ranks are added, and the clip fires less often.",
    meaning=__doc__,
    fix="Clip by the norm over all ranks. With FSDP 1, call model.clip_grad_norm_(max_norm) on the wrapper; with "
    "fully_shard, give clip_grad_norm_ the parameters themselves, and not their local tensors.",
    find=find,
)
