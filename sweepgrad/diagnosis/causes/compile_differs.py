"""Under torch.compile the gradient is further from the uncompiled one than rounding explains."""

from sweepgrad.diagnosis.checks.gradient import OffWhenCompiled
from sweepgrad.diagnosis.findings import Cause, plainly

CAUSE = Cause(
    id="compile_differs",
    kind="bug",
    check="gradient",
    symptom="The compiled model learns otherwise than the uncompiled one.",
    meaning=__doc__,
    fix="Look for what torch.compile fixes when it traces: a branch on is_compiling(), a number that is read from "
    "outside the model, or a custom operator. Mark that part with @torch.compiler.disable.",
    explains={OffWhenCompiled: plainly()},
    changes_the_gradient=False,
)
