"""An update holds another number of examples than the reference's."""

from collections.abc import Iterator

from sweepgrad.diagnosis.against.aspect import OtherBatchSize
from sweepgrad.diagnosis.checks.examples import OtherBatch
from sweepgrad.diagnosis.evidence import Evidence
from sweepgrad.diagnosis.findings import Cause, Finding, as_measured, each_named


def _explain(evidence: Evidence, batch: OtherBatch) -> Iterator[Finding]:
    fix = "Leave micro_batch unset, so that it follows from effective_batch, or lower effective_batch to match."
    if evidence.main:
        fix = "Divide the batch by ranks and accumulation steps only once: {micro_batch} is already each piece's."
    yield as_measured(batch, fix if batch.smaller else "")


CAUSE = Cause(
    id="effective_batch",
    kind="recipe",
    check="examples",
    symptom="More GPUs give a worse model in as many epochs.",
    meaning=__doc__,
    fix="Divide the per-device batch by ranks x accumulation steps. If the larger batch is meant, retune the "
    "learning rate and the number of updates for it.",
    explains={OtherBatchSize: each_named({}), OtherBatch: _explain},
    fix_against="An update holds the per-device batch x ranks x accumulation steps: make that the other command's. If "
    "the other batch is meant, retune the learning rate and the number of updates for it.",
)
