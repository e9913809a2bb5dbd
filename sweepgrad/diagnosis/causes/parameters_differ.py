"""Other parameters are trained than in the reference, or they are tied, shaped or initialised otherwise."""

from collections.abc import Iterator

from sweepgrad.diagnosis import wording
from sweepgrad.diagnosis.against.aspect import OtherTensors
from sweepgrad.diagnosis.checks.gradient import OffTheTwin
from sweepgrad.diagnosis.checks.parameters import OtherFirstWeights, OtherParameters
from sweepgrad.diagnosis.evidence import Evidence
from sweepgrad.diagnosis.findings import Cause, Finding, each_named, plainly

INITIALISE = "Initialise or load these weights as one process does. After to_empty(), every tensor needs that anew."


def _unfrozen_earlier(evidence: Evidence, off: OffTheTwin) -> Iterator[Finding]:
    found = off.found
    here_only = [part.name for part in found.out if not found.expected[part.place].any()]
    there_only = [part.name for part in found.out if not found.got[part.place].any()]
    names, where = (here_only, "here") if here_only else (there_only, "in one process")
    if off.step > 1 and len(names) == len(found.out) < len(found.parts):
        text = f"in update {off.step}, {wording.listed(names)} got a gradient only {where}"
        yield Finding(
            text, off.step, fix="Freeze and unfreeze by the number of updates, alike on every rank.", gap=off.gap
        )


CAUSE = Cause(
    id="parameters_differ",
    kind="bug",
    check="parameters",
    symptom="Under FSDP or on the meta device, a layer does not learn, or tied weights come apart.",
    meaning=__doc__,
    fix="Build the same model in every layout. Tie weights again after to_empty(), and make the optimizer last, from "
    "the parameters as they are once the model is wrapped and sharded.",
    explains={
        OtherTensors: each_named({"first weights": "Load or initialise these weights as the other command does."}),
        OtherParameters: plainly(),
        OtherFirstWeights: plainly(INITIALISE),
        OffTheTwin: _unfrozen_earlier,
    },
    fix_against="Build, tie and freeze the same layers as the other command, and give the optimizer the same ones.",
)
