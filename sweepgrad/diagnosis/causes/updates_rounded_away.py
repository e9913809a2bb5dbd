"""The weights' type is too coarse for the steps, so that much of the model never moves."""

from sweepgrad.diagnosis.checks.precision import RoundedAway
from sweepgrad.diagnosis.findings import Cause, plainly

CAUSE = Cause(
    id="updates_rounded_away",
    kind="bug",
    check="precision",
    symptom="The loss stalls early with half-precision weights.",
    meaning=__doc__,
    fix="Keep the weights in fp32 and compute under autocast, or use an optimizer with stochastic rounding or "
    "Kahan summation.",
    explains={RoundedAway: plainly()},
    changes_the_gradient=False,
)
