"""Ranks that share each layer by tensor parallelism take different batches."""

from sweepgrad.diagnosis.checks.ranks import OtherBatches
from sweepgrad.diagnosis.findings import Cause, plainly

FIX = (
    "Give all ranks of a tensor-parallel group the same batch: seed the shuffle and the sampler by the data-parallel "
    "rank, and not by the global one."
)

CAUSE = Cause(
    id="batch_not_shared",
    kind="bug",
    check="ranks",
    symptom="With tensor parallelism the loss falls slowly or not at all.",
    meaning=__doc__,
    fix=FIX,
    explains={OtherBatches: plainly(FIX)},
)
