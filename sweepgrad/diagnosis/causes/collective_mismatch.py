"""Ranks are in different collectives, or one waits for a rank that has ended."""

from collections.abc import Iterator

from sweepgrad.diagnosis.checks.ranks import Mismatched
from sweepgrad.diagnosis.evidence import Evidence
from sweepgrad.diagnosis.findings import Cause, Finding, as_measured
from sweepgrad.ledger.collectives import Parting

FIXES: dict[str, str] = {
    Parting.CALLS: "Let every rank make the same collectives in the same order. Move this call out of any branch that "
    "only some ranks take, or let them agree on the branch first, with an all_reduce. For work on one rank alone, "
    "call model.module and not DDP's wrapper.",
    Parting.ARGUMENTS: "Give this call the same size, dtype, operation and root on every rank. Pad tensors to one "
    "size first, or gather them with all_gather_object.",
    Parting.BATCHES: "Give every rank the same number of batches: share out one plan of batches, or stop all at the "
    "smallest len(loader), found with an all_reduce. Skip a batch on all ranks or on none.",
    Parting.GONE: "Let every rank make this call, or none. If one rank decides to stop early, broadcast its decision, "
    "so that all leave together.",
    Parting.CIRCLE: "Let every rank set up its groups and call their collectives in one order, and give each send a "
    "receive that is ready for it.",
}


def _explain(evidence: Evidence, found: Mismatched) -> Iterator[Finding]:
    yield as_measured(found, FIXES[found.how])


CAUSE = Cause(
    id="collective_mismatch",
    kind="bug",
    check="ranks",
    symptom="The job hangs, times out in NCCL, or dies with a closed connection or SIGABRT.",
    meaning=__doc__,
    fix="Let every rank make the same collectives in the same order, on the same number of batches.",
    explains={Mismatched: _explain},
    changes_the_gradient=False,
)
