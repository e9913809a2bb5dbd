"""Under FSDP, a change to a parameter or its gradient never reaches the shard."""

from collections.abc import Iterator

from sweepgrad.diagnosis.checks.state import LostWrite
from sweepgrad.diagnosis.evidence import Evidence
from sweepgrad.diagnosis.findings import Cause, Finding, as_measured


def _explain(evidence: Evidence, write: LostWrite) -> Iterator[Finding]:
    fix = "Make that change after the optimizer's step, in place, or use DDP."
    yield as_measured(write, fix if write.in_a_forward else "")


CAUSE = Cause(
    id="write_lost",
    kind="bug",
    check="state",
    symptom="Under FSDP, a hand-written optimizer, a clamp or an averaged copy of the model has no effect.",
    meaning=__doc__,
    fix="Change the tensor in place under torch.no_grad(), as in p.copy_(new), and do not assign to its .data.",
    explains={LostWrite: _explain},
    changes_the_gradient=False,
)
