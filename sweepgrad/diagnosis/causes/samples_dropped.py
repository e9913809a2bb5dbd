"""An epoch leaves out examples that the reference's has, beyond a last partial batch."""

import math
from collections.abc import Iterator

from sweepgrad.diagnosis.checks.examples.coverage import LeftOut
from sweepgrad.diagnosis.evidence import Evidence
from sweepgrad.diagnosis.findings import Cause, Finding, as_measured

ABOUT = 0.1  # Padding and dropped last batches blur the counts.


def _explain(evidence: Evidence, left_out: LeftOut) -> Iterator[Finding]:
    yield as_measured(left_out, _fix(evidence, left_out.drawn, left_out.meant))


def _fix(evidence: Evidence, drawn: int, meant: int) -> str:
    ranks = evidence.cell.world_size
    if ranks > 1 and math.isclose(drawn * ranks, meant, rel_tol=ABOUT):
        own = "the DistributedSampler" if evidence.uses("DistributedSampler") else "your own sharding"
        return (
            f"The data is divided among the ranks twice. Keep one of the two: if your framework shards the loader that "
            f"it is given, take {own} out of the script."
        )
    if drawn >= meant:
        return "The ranks' shares overlap. Give every rank's sampler the same seed, and that rank's own number."
    return ""


CAUSE = Cause(
    id="samples_dropped",
    kind="bug",
    check="examples",
    symptom="Epochs are shorter than they should be, and the model overfits sooner.",
    meaning=__doc__,
    fix="Shard the data exactly once, with the rank and world size of the process group, and let every rank run "
    "through its whole share.",
    explains={LeftOut: _explain},
    changes_the_gradient=False,
)
