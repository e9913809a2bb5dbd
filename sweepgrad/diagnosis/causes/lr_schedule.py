"""The learning rate differs from the reference's, or between ranks."""

from collections.abc import Iterator

from sweepgrad.diagnosis import tolerances, wording
from sweepgrad.diagnosis.against.aspect import OtherRates
from sweepgrad.diagnosis.causes.update_differs import SAME_GROUPS
from sweepgrad.diagnosis.checks.schedule import OtherRate, RateByRank
from sweepgrad.diagnosis.evidence import Course, Evidence, series
from sweepgrad.diagnosis.evidence.sketches import alike
from sweepgrad.diagnosis.findings import OTHER_EPOCHS, Cause, Finding, as_measured, each_named, plainly
from sweepgrad.ledger import Seen

EVERY_RANK = "Step the scheduler on every rank, and give it a metric that is the same on all of them."


def _explain(evidence: Evidence, rate: OtherRate) -> Iterator[Finding]:
    course, apart = rate.course, rate.apart
    if course is None or apart is None:
        yield as_measured(rate)
        return
    ratios = [own / meant for own, meant in zip(apart.own_series, apart.meant_series, strict=False) if meant > 0]
    if ratios and alike(ratios, tolerances.ROUNDING) and (len(ratios) > 1 or rate.step == 1):
        fix = "Let the learning rate follow the effective batch, not the per-device batch or the number of ranks."
        if apart.parameters and not wording.meanings(ratios[0], course.updates[0]):
            fix = SAME_GROUPS
        text = f"{rate.text}; in every update it is {wording.times(ratios[0], course.updates[0])}"
        yield Finding(text, rate.step, evidence.site(Seen.OPTIMIZER), fix)
        return
    reached = next((step for step, meant in enumerate(apart.meant_series, 1) if series.same(meant, apart.own)), 0)
    text = rate.text + (f"; the twin gets there at update {reached}" if reached > rate.step else "")
    yield Finding(text, rate.step, *_advice(evidence, course), unless=OTHER_EPOCHS if rate.step > 1 else ())


def _advice(evidence: Evidence, course: Course) -> tuple[str | None, str]:
    """By how often the scheduler was stepped between the first update and the second."""
    own, meant = (run.fact(Seen.SCHEDULER_STEPS) for run in (course.ledger, course.twin or course.ledger))
    site = evidence.site(Seen.SCHEDULER_STEP)
    if own is None or meant is None:
        return site or course.updates[0].rows[0].site, ""
    if own.value == meant.value:
        fix = "Count the schedule's length and warm-up in optimizer updates, which no layout changes."
        return evidence.site(Seen.SCHEDULER) or site, fix
    text = f"The scheduler is stepped {own.value} times in an update, and the twin's {meant.value}. "
    if " > " in (site or ""):
        text += "The library steps it once for each process: step it yourself, or scale its length to match."
        return site, text
    return site, text + "Step it only when the optimizer has stepped."


CAUSE = Cause(
    id="lr_schedule",
    kind="bug",
    check="schedule",
    symptom="The learning rate runs out early.",
    meaning=__doc__,
    fix="Step the scheduler once per optimizer update, and count its length in updates.",
    explains={
        OtherRates: each_named(
            {"updates": "Train for as many epochs or updates, and keep or drop a short last batch alike."}
        ),
        RateByRank: plainly(EVERY_RANK),
        OtherRate: _explain,
    },
    changes_the_gradient=False,
    fix_against="Use the other command's rate, schedule, warm-up and length, counted in updates. Under "
    "Accelerate, a prepared scheduler is stepped once for each process.",
)
