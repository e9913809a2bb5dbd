"""Other parameters are trained than in the reference, or they are tied, shaped or initialised otherwise."""

from sweepgrad.diagnosis.checks.parameters import OtherFirstWeights, OtherParameters
from sweepgrad.diagnosis.findings import Cause, plainly

INITIALISE = "Initialise or load these weights as one process does. After to_empty(), every tensor needs that anew."


CAUSE = Cause(
    id="parameters_differ",
    kind="bug",
    check="parameters",
    symptom="Under FSDP or on the meta device, a layer does not learn, or tied weights come apart.",
    meaning=__doc__,
    fix="Build the same model in every layout. Tie weights again after to_empty(), and make the optimizer last, from "
    "the parameters as they are once the model is wrapped and sharded.",
    explains={OtherParameters: plainly(), OtherFirstWeights: plainly(INITIALISE)},
)
