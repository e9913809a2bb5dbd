"""From the same weights and examples, a module's output differs from the reference's."""

from collections.abc import Iterator

from sweepgrad.diagnosis.checks.gradient import OffTheTwin
from sweepgrad.diagnosis.evidence import Evidence
from sweepgrad.diagnosis.findings import Cause, Finding, inferred
from sweepgrad.ledger import Seen


def _explain(evidence: Evidence, off: OffTheTwin) -> Iterator[Finding]:
    place, parting = evidence.parting.differs_at, evidence.parting
    talks_to_other_ranks = evidence.exact and evidence.exact.fact(Seen.COLLECTIVES)
    if place and not (parting.same_micro_batches or parting.same_share or talks_to_other_ranks):
        text = f"{off.text}; given one micro-batch alone, the two first part at {place.name}"
        yield inferred(off, text, place.site)


CAUSE = Cause(
    id="forward_differs",
    kind="bug",
    check="gradient",
    symptom="The loss differs from one process's from the first update on.",
    meaning=__doc__,
    fix="Make that place compute the same in every layout: look for a module that is swapped, or a number that follows "
    "the rank, the world size or the accumulation.",
    explains={OffTheTwin: _explain},
)
