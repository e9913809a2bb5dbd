"""Under FSDP, a change to a parameter or its gradient never reaches the shard."""

from collections.abc import Iterator

from sweepgrad.diagnosis.evidence import Evidence
from sweepgrad.diagnosis.verdict import Cause, Finding
from sweepgrad.ledger import Seen


def find(evidence: Evidence) -> Iterator[Finding]:
    for fact in evidence.cell.facts(Seen.WRITE_LOST):
        step, name = fact.value
        if name is None:
            yield Finding("other values were assigned to a DTensor's .data, and it kept its old ones", step, fact.site)
        else:
            text = f"the forward changed {name}, but only in the gathered copy, which FSDP then throws away"
            yield Finding(text, step, fix="Make that change after the optimizer's step, in place, or use DDP.")


CAUSE = Cause(
    id="write_lost",
    kind="bug",
    check="state",
    symptom="Under FSDP, a hand-written optimizer, a clamp or an averaged copy of the model has no effect.",
    meaning=__doc__,
    fix="Change the tensor in place under torch.no_grad(), as in p.copy_(new), and do not assign to its .data.",
    find=find,
    changes_the_gradient=False,
)
