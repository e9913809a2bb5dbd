"""From the same weights and examples, a module's output differs from the reference's."""

from collections.abc import Iterator

from sweepgrad.diagnosis.against.aspect import OtherForward
from sweepgrad.diagnosis.checks.gradient import OffTheTwin
from sweepgrad.diagnosis.evidence import Evidence
from sweepgrad.diagnosis.findings import Cause, Finding, each_named, inferred
from sweepgrad.ledger import Seen


def _explain(evidence: Evidence, off: OffTheTwin) -> Iterator[Finding]:
    place, parting = evidence.parting.differs_at, evidence.parting
    talks_to_other_ranks = evidence.exact and evidence.exact.fact(Seen.COLLECTIVES)
    if place and not (parting.same_micro_batches or parting.same_share or talks_to_other_ranks):
        text = f"{off.text}; given one micro-batch alone, the two first part at {place.name}"
        yield inferred(off, text, place.site)


AGAINST = {
    "dropout": "Use the other command's kind of dropout, at the same places and rates, and call model.train() before "
    "training if it does.",
    "random numbers": "Draw the same kind of random numbers as the other command, and use them alike.",
    "loss": "Compare the losses' terms and weights, label smoothing, ignored labels, and what each is a mean over. "
    "If they are alike, look at what follows the last layer, and at branches that only some examples take.",
}

CAUSE = Cause(
    id="forward_differs",
    kind="bug",
    check="gradient",
    symptom="The loss differs from one process's from the first update on.",
    meaning=__doc__,
    fix="Make that place compute the same in every layout: look for a module that is swapped, or a number that follows "
    "the rank, the world size or the accumulation.",
    explains={OtherForward: each_named(AGAINST, ("batch_dependent",)), OffTheTwin: _explain},
    fix_against="Compare what the two commands compute from the layer before up to these lines.",
)
