"""Ranks or micro-batches train on the same examples."""

from collections.abc import Iterator

from sweepgrad.diagnosis.checks.examples.repeats import MoreRepeats, OtherOrders, Repeats
from sweepgrad.diagnosis.evidence import Evidence
from sweepgrad.diagnosis.findings import Cause, Finding, as_measured
from sweepgrad.ledger import Epoch


def _explain(evidence: Evidence, repeats: Repeats) -> Iterator[Finding]:
    fix, more = _fix(evidence, evidence.cell.first(Epoch)), isinstance(repeats, MoreRepeats)
    if isinstance(repeats, OtherOrders):
        fix = "Split or shuffle the data set with one seed on all ranks, as in random_split(..., generator=...)."
    elif more and evidence.cell.world_size == 1:
        fix = "Fetch a new batch for every micro-batch. If it comes from a stream, give each worker its own share."
    yield as_measured(repeats, fix, ("samples_dropped",) if more else ())


def _fix(evidence: Evidence, epoch: Epoch | None) -> str:
    if epoch is None:
        return "Let each rank pick other examples: slice by rank, or seed their generator with seed + rank."
    if epoch.dataset_size is None:
        return "Let the stream give each rank, and each of its workers, a share of its own."
    if evidence.uses("DistributedSampler"):
        return (
            "Check that this loader is given the DistributedSampler, and that the sampler has the process group's "
            "rank and world size, and the same seed on all ranks."
        )
    return ""


CAUSE = Cause(
    id="duplicated_samples",
    kind="bug",
    check="examples",
    symptom="More GPUs do not shorten an epoch.",
    meaning=__doc__,
    fix="Give each rank its own share of the data: a DistributedSampler with one seed on all ranks, or your "
    "framework's prepared DataLoader.",
    explains={Repeats: _explain},
    changes_the_gradient=False,
)
