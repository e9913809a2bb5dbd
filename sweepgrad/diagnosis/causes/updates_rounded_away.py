"""The weights' type is too coarse for the steps, so that much of the model never moves."""

from collections.abc import Iterator

from sweepgrad.diagnosis import tolerances, wording
from sweepgrad.diagnosis.evidence import Evidence
from sweepgrad.diagnosis.verdict import Cause, Finding
from sweepgrad.ledger import Gap, Movement, Seen


def find(evidence: Evidence) -> Iterator[Finding]:
    for movement in evidence.cell.of(Movement):
        if movement.plain and movement.stuck > tolerances.STUCK:
            text = (
                f"{movement.stuck:.0%} of the {movement.precision} weights that had a gradient never changed in "
                f"{movement.updates} updates, above all in {wording.listed(movement.names)}: a step below half the "
                "spacing of that type is rounded away"
            )
            site = evidence.site(Seen.HALVED) or evidence.site(Seen.OPTIMIZER)
            yield Finding(text, 1, site, gap=Gap(movement.stuck, tolerances.STUCK))


CAUSE = Cause(
    id="updates_rounded_away",
    kind="bug",
    check="precision",
    symptom="The loss stalls early with half-precision weights.",
    meaning=__doc__,
    fix="Keep the weights in fp32 and compute under autocast, or use an optimizer with stochastic rounding or "
    "Kahan summation.",
    find=find,
    changes_the_gradient=False,
)
