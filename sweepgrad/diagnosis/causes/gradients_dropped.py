"""Some micro-batches' gradients are cleared before the step."""

from collections.abc import Iterator

from sweepgrad.diagnosis.checks.step import ClearedEarly
from sweepgrad.diagnosis.evidence import Evidence
from sweepgrad.diagnosis.findings import Cause, Finding, as_measured


def _explain(evidence: Evidence, cleared: ClearedEarly) -> Iterator[Finding]:
    in_the_users_loop = " > " not in (cleared.row.site or "") and cleared.site is not None
    fix = "Move this line to just after the optimizer's step, so that it runs once for each update."
    yield as_measured(cleared, fix if in_the_users_loop else "")


CAUSE = Cause(
    id="gradients_dropped",
    kind="bug",
    check="step",
    symptom="Accumulation changes nothing, or adds noise.",
    meaning=__doc__,
    fix="Clear gradients only after the optimizer has stepped. Under Accelerate, call optimizer.zero_grad() after"
    " optimizer.step(), and never model.zero_grad().",
    explains={ClearedEarly: _explain},
)
