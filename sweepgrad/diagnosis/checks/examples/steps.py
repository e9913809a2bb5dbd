"""Does each step come after a full window of micro-batches, and does an epoch's short last one get a step?"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from sweepgrad.diagnosis.answers import Difference
from sweepgrad.diagnosis.evidence import Course, samples, windows
from sweepgrad.diagnosis.evidence.update import Update, last_clearing
from sweepgrad.ledger import Seen


class MisplacedStep(Difference):
    pass


class EarlyStep(MisplacedStep):
    pass


class CarriedOver(MisplacedStep):
    """An epoch's last micro-batches became a part of the next epoch's first update."""


def differences(course: Course) -> Iterator[Difference]:
    if len({update.window for update in course.twin_updates}) <= 1:  # Or the script varies its window on purpose.
        for found in (*_misplaced_steps(course), *_left_out(course)):
            yield replace(found, text=found.text + course.how_seen)


def _misplaced_steps(course: Course) -> Iterator[Difference]:
    full = course.window
    for place, update in enumerate(course.updates):
        site, epochs, step = update.rows[0].site, windows.epochs_of(update), update.step
        if windows.is_left_over_from_an_epoch(update):
            lost = last_clearing(update.rows[0])
            yield MisplacedStep(f"an epoch's last {lost} micro-batches were cleared without a step", step, site)
        elif update.window > full and (len(set(epochs)) > 1 or not epochs) and (course.twin_updates or epochs):
            text = f"update {step} holds {update.window} micro-batches, not {full}: the epoch before left some over"
            yield CarriedOver(text, step, site)
        elif 0 < update.window < full and _comes_early(place, course.updates, course.twin_updates):
            yield EarlyStep(f"update {step} came after {update.window} of {full} micro-batches", step, site)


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


def _left_out(course: Course) -> Iterator[Difference]:
    updates, twin, last = course.updates, course.twin, course.updates[-1]
    if course.window == 1:
        return
    twin_ends_alike = twin and (twin.facts(Seen.LEFT_OVER) or len(course.twin_updates) == len(updates))
    if (left := course.ledger.facts(Seen.LEFT_OVER)) and not twin_ends_alike:
        text = f"the script's last {left[0].value} micro-batches never reached a step"
        yield MisplacedStep(text, last.step, last.rows[0].site)
    used = samples.in_first_epoch(updates, course.ledger)
    meant = samples.in_first_epoch(course.twin_updates, twin) if twin and course.twin_updates else None
    batch = samples.typical([samples.examples(update) for update in updates])
    if used and meant and not used % batch and meant % batch and batch / course.window <= meant - used < batch:
        text = f"an epoch trains on {meant - used} examples fewer than the twin's: the short last window is left out"
        yield MisplacedStep(text, used // batch + 1, last.rows[0].site)
