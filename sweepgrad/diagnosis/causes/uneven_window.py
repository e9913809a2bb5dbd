"""An update comes after the wrong number of micro-batches, or a short last one is dropped or weighted as a full one."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from sweepgrad.diagnosis import tolerances
from sweepgrad.diagnosis.evidence import Course, Evidence, samples, windows
from sweepgrad.diagnosis.evidence.update import Update, last_clearing
from sweepgrad.diagnosis.verdict import Cause, Finding
from sweepgrad.ledger import Gap, Seen


def find(evidence: Evidence) -> Iterator[Finding]:
    for course in evidence.courses:
        for found in in_course(course):
            cut = "; seen with the middle of the epoch cut out" if course.shortened else ""
            yield replace(found, evidence=found.evidence + cut)
    for comparison in evidence.suspects:
        update, factor = comparison.update, comparison.factor
        if comparison.twin and factor and update.window < evidence.courses[0].window:
            yield replace(
                _weighted_as_full(update, evidence.courses[0].window, factor), gap=comparison.gap, inferred=True
            )


def in_course(course: Course) -> Iterator[Finding]:
    if len({update.window for update in course.twin_updates}) <= 1:  # Or the script varies its window on purpose.
        yield from _misplaced_steps(course)
        yield from _left_out(course)
    for update, share in course.weighed.short:
        yield _weighted_as_full(update, course.window, share)


def _weighted_as_full(update: Update, full: int, share: float) -> Finding:
    text = (
        f"the short last window ({update.window} of {full} micro-batches) is weighted as a full one, so its gradient "
        f"is {share:.2f} times the reference's"
    )
    fix = "In an epoch's last window, divide the loss by the micro-batches that are really left."
    return Finding(text, update.step, update.backward_site, fix, Gap(abs(share - 1), 10 * tolerances.LEAST_FACTOR))


def _misplaced_steps(course: Course) -> Iterator[Finding]:
    full = course.window
    for place, update in enumerate(course.updates):
        site, epochs, step = update.rows[0].site, windows.epochs_of(update), update.step
        if windows.is_left_over_from_an_epoch(update):
            lost = last_clearing(update.rows[0])
            yield Finding(f"an epoch's last {lost} micro-batches were cleared without a step", step, site)
        elif update.window > full and (len(set(epochs)) > 1 or not epochs) and (course.twin_updates or epochs):
            text = f"update {step} holds {update.window} micro-batches, not {full}: the epoch before left some over"
            yield Finding(text, step, site)
        elif 0 < update.window < full and _comes_early(place, course.updates, course.twin_updates):
            fix = "Step after every full window: (i + 1) % accum_steps == 0, where i counts from 0."
            yield Finding(f"update {step} came after {update.window} of {full} micro-batches", step, site, fix)


def _comes_early(place: int, updates: Sequence[Update], twin: Sequence[Update]) -> bool:
    if place == len(updates) - 1:
        return False
    now, following = windows.epochs_of(updates[place]), windows.epochs_of(updates[place + 1])
    if now and following:
        return now[-1] == following[0]
    if place < len(twin):  # With no epochs to go by, a short window is right where the twin's batch is short too.
        sizes = [[samples.examples(update) for update in run] for run in (updates, twin)]
        return sizes[1][place] >= samples.typical(sizes[1]) == samples.typical(sizes[0])
    return place == 0


def _left_out(course: Course) -> Iterator[Finding]:
    updates, twin, last = course.updates, course.twin, course.updates[-1]
    if course.window == 1:
        return
    twin_ends_alike = twin and (twin.facts(Seen.LEFT_OVER) or len(course.twin_updates) == len(updates))
    if (left := course.ledger.facts(Seen.LEFT_OVER)) and not twin_ends_alike:
        text = f"the script's last {left[0].value} micro-batches never reached a step"
        yield Finding(text, last.step, last.rows[0].site)
    used = samples.in_first_epoch(updates, course.ledger)
    meant = samples.in_first_epoch(course.twin_updates, twin) if twin and course.twin_updates else None
    batch = samples.typical([samples.examples(update) for update in updates])
    if used and meant and not used % batch and meant % batch and batch / course.window <= meant - used < batch:
        text = f"an epoch trains on {meant - used} examples fewer than the twin's: the short last window is left out"
        yield Finding(text, used // batch + 1, last.rows[0].site)


CAUSE = Cause(
    id="uneven_window",
    kind="bug",
    check="examples",
    symptom="A blip in the gradient norm at each epoch's start or end.",
    meaning=__doc__,
    fix="Step at the end of each epoch too, and divide that short last window by the micro-batches that it really"
    " holds.",
    find=find,
)
