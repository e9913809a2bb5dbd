"""An update comes after the wrong number of micro-batches, or a short last one is dropped or weighted as a full one."""

from collections.abc import Iterator

from sweepgrad.diagnosis.checks.examples.steps import EarlyStep, MisplacedStep
from sweepgrad.diagnosis.checks.gradient import OffTheTwin
from sweepgrad.diagnosis.checks.loss_terms import ShortWindow, short_window
from sweepgrad.diagnosis.evidence import Evidence
from sweepgrad.diagnosis.findings import Cause, Finding, as_measured, inferred, plainly

EARLY = "Step after every full window: (i + 1) % accum_steps == 0, where i counts from 0."
SHORT = "In an epoch's last window, divide the loss by the micro-batches that are really left."


def _misplaced(evidence: Evidence, step: MisplacedStep) -> Iterator[Finding]:
    yield as_measured(step, EARLY if isinstance(step, EarlyStep) else "")


def _in_a_short_window(evidence: Evidence, off: OffTheTwin) -> Iterator[Finding]:
    update, factor = off.found.update, off.found.factor
    if factor and update.window < evidence.courses[0].window:
        yield inferred(off, short_window(update, evidence.courses[-1], factor).text, fix=SHORT)


CAUSE = Cause(
    id="uneven_window",
    kind="bug",
    check="examples",
    symptom="A blip in the gradient norm at each epoch's start or end.",
    meaning=__doc__,
    fix="Step at the end of each epoch too, and divide that short last window by the micro-batches that it really"
    " holds.",
    explains={MisplacedStep: _misplaced, ShortWindow: plainly(SHORT), OffTheTwin: _in_a_short_window},
)
