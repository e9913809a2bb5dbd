"""A loader that was asked to shuffle gives every epoch in one order."""

from collections.abc import Iterator

from sweepgrad.diagnosis.checks.examples.order import Cycled, SameOrder
from sweepgrad.diagnosis.evidence import Evidence
from sweepgrad.diagnosis.findings import Cause, Finding, as_measured, plainly

CYCLED = "Loop over the DataLoader anew for each epoch: itertools.cycle repeats the first."


def _explain(evidence: Evidence, same: SameOrder) -> Iterator[Finding]:
    yield as_measured(same, _fix(evidence))


def _fix(evidence: Evidence) -> str:
    if evidence.uses("set_epoch"):
        return "Give set_epoch a number that changes, and call it on this loader's sampler before the loop begins."
    return "" if evidence.uses("DistributedSampler") else "Seed the generator that shuffles once, not in every epoch."


CAUSE = Cause(
    id="same_order_each_epoch",
    kind="bug",
    check="examples",
    symptom="The loss repeats a pattern every epoch.",
    meaning=__doc__,
    fix="Call sampler.set_epoch(epoch) before each epoch's loop.",
    explains={SameOrder: _explain, Cycled: plainly(CYCLED)},
    changes_the_gradient=False,
)
