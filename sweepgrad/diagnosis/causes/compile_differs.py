"""Under torch.compile the gradient is further from the uncompiled one than rounding explains."""

import math
from collections.abc import Iterator

from sweepgrad.diagnosis import wording
from sweepgrad.diagnosis.evidence import Evidence
from sweepgrad.diagnosis.verdict import Cause, Finding


def find(evidence: Evidence) -> Iterator[Finding]:
    for found in (found for found in evidence.compiled if found.outcome == "differs"):
        gap, names = found.out[0], [str(gap.tensor) for gap in found.out]
        far = f"at least {wording.share(gap.error)} from the uncompiled one"
        how = far if math.isfinite(gap.error) else "not finite"
        text = (
            f"at the weights of update {found.step}, the compiled gradient of {gap.tensor} is {how}, in each of "
            f"{len(found.batches)} batches, where rounding explains {wording.share(gap.tolerance)}"
        )
        if names[1:]:
            text += f"; {wording.listed(names[1:])} {'is' if len(names) == 2 else 'are'} out too"
        yield Finding(text, found.step, gap=gap)


CAUSE = Cause(
    id="compile_differs",
    kind="bug",
    check="gradient",
    symptom="The compiled model learns otherwise than the uncompiled one.",
    meaning=__doc__,
    fix="Look for what torch.compile fixes when it traces: a branch on is_compiling(), a number that is read from "
    "outside the model, or a custom operator. Mark that part with @torch.compiler.disable.",
    find=find,
    changes_the_gradient=False,
)
