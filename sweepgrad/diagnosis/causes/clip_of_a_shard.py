"""The gradient is sharded, and each rank clips its part by that part's own norm."""

from sweepgrad.diagnosis.checks.step import ClippedByShard
from sweepgrad.diagnosis.findings import Cause, plainly

CAUSE = Cause(
    id="clip_of_a_shard",
    kind="bug",
    check="step",
    symptom="Under FSDP, the logged gradient norm falls as ranks are added, and the clip fires less often.",
    meaning=__doc__,
    fix="Clip by the norm over all ranks. With FSDP 1, call model.clip_grad_norm_(max_norm) on the wrapper; with "
    "fully_shard, give clip_grad_norm_ the parameters themselves, and not their local tensors.",
    explains={ClippedByShard: plainly()},
)
