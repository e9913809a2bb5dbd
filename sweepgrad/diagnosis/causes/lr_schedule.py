"""The learning rate differs from the reference's, or between ranks."""

import math
from collections.abc import Iterator, Sequence

from sweepgrad.diagnosis import wording
from sweepgrad.diagnosis.evidence import Course, Evidence
from sweepgrad.diagnosis.evidence.sketches import alike
from sweepgrad.diagnosis.verdict import Cause, Finding
from sweepgrad.ledger import Seen

Rates = list[list[float]]  # for each update, of each parameter group


def find(evidence: Evidence) -> Iterator[Finding]:
    for course in evidence.courses:
        yield from _between_ranks(evidence, course)
        # A shortened epoch distorts a schedule that moves within the epoch, and the main run has shown that one.
        moves = len({tuple(update.rows[0].lr) for update in evidence.courses[0].updates}) > 1
        comparable = not (evidence.data_parallel and evidence.other_batch) and not (course.shortened and moves)
        if course.twin_updates and comparable:
            yield from _against_the_twin(evidence, course)
    if evidence.batches and evidence.reference_batches and not evidence.other_batch:
        for step, (own, meant) in enumerate(zip(evidence.batches.lr, evidence.reference_batches.lr, strict=False), 1):
            if not math.isclose(own, meant, rel_tol=1e-6):
                yield Finding(f"at update {step} the learning rate is {own:.3g}, and the reference's {meant:.3g}", step)
                return


def _between_ranks(evidence: Evidence, course: Course) -> Iterator[Finding]:
    for update in course.updates:
        first = update.rows[0]
        if other := next((row for row in update.rows if not all(map(_same, row.lr, first.lr))), None):
            text = f"at update {update.step} rank 0's learning rate is {max(first.lr):.4g}"
            text += f", and another's {max(other.lr):.4g}"
            fix = "Step the scheduler on every rank, and give it a metric that is the same on all of them."
            yield Finding(text, update.step, evidence.site(Seen.SCHEDULER_STEP) or first.site, fix)
            return


def _against_the_twin(evidence: Evidence, course: Course) -> Iterator[Finding]:
    updates = course.updates[:1] if course.ledger.facts(Seen.SCHEDULE_FOLLOWS_A_METRIC) else course.updates
    own, meant = ([update.rows[0].lr for update in run] for run in (updates, course.twin_updates))
    place = _first_difference(own, meant, range(len(own)))
    # Some frameworks hold the schedule back on a skipped step, and some do not.
    stepped = [sum(not update.rows[0].skipped for update in updates[:before]) for before in range(len(own))]
    if place is None or _first_difference(own, meant, stepped) is None:
        return
    if place and evidence.other_batch:  # A schedule that goes by examples follows from the larger batch.
        by_examples = [before * evidence.other_batch[0] // evidence.other_batch[1] for before in range(len(own))]
        if sum(other < len(meant) for other in by_examples) > 1 and _first_difference(own, meant, by_examples) is None:
            return
    rate, other = next(pair for pair in zip(own[place], meant[place], strict=False) if not _same(*pair))
    digits = next(digits for digits in range(4, 18) if f"{rate:.{digits}g}" != f"{other:.{digits}g}")
    text = f"at update {place + 1} the learning rate is {rate:.{digits}g}, and the twin's {other:.{digits}g}"
    ratios = [max(a) / max(b) for a, b in zip(own, meant, strict=False) if a and any(b)]
    if ratios and alike(ratios, 1e-4) and (len(ratios) > 1 or not place):
        fix = "Let the learning rate follow the effective batch, not the per-device batch or the number of ranks."
        text += f"; in every update it is {wording.times(ratios[0], updates[0])}"
        yield Finding(text, place + 1, evidence.site(Seen.OPTIMIZER), fix)
        return
    reached = next((step for step, rates in enumerate(meant, 1) if all(map(_same, rates, own[place]))), 0)
    text += f"; the twin gets there at update {reached}" if reached > place + 1 else ""
    # These causes give an epoch another length.
    unless = ("samples_dropped", "duplicated_samples", "uneven_window") if place else ()
    site, fix = _advice(evidence, course)
    yield Finding(text, place + 1, site, fix, unless=unless)


def _advice(evidence: Evidence, course: Course) -> tuple[str | None, str]:
    """By how often the scheduler was stepped between the first update and the second."""
    own, meant = (
        next(iter(run.facts(Seen.SCHEDULER_STEPS)), None) for run in (course.ledger, course.twin or course.ledger)
    )
    site = evidence.site(Seen.SCHEDULER_STEP)
    if own is None or meant is None:
        return site or course.updates[0].rows[0].site, ""
    if own.value == meant.value:
        fix = "Count the schedule's length and warm-up in optimizer updates, which no layout changes."
        return evidence.site(Seen.SCHEDULER) or site, fix
    text = f"The scheduler is stepped {own.value} times in an update, and the twin's {meant.value}. "
    if " > " in (site or ""):
        return (
            site,
            text + "The library steps it once for each process: step it yourself, or scale its length to match.",
        )
    return site, text + "Step it only when the optimizer has stepped."


def _same(own: float, meant: float) -> bool:
    return math.isclose(own, meant, rel_tol=1e-5, abs_tol=1e-12)


def _first_difference(own: Rates, meant: Rates, places: Sequence[int]) -> int | None:
    """`places`: the twin's update to hold each of the cell's against.

    A schedule that goes by the fraction of an epoch may lead or lag by less than one update, as lengths are rounded.
    """
    for index, place in enumerate(places):
        if max(index, place) < len(meant) and not all(map(_same, own[index], meant[place])):
            around = list(zip(*meant[max(0, place - 1) : place + 2], strict=False))
            steps = [max(abs(rate - now) for rate in rates) for now, rates in zip(meant[place], around, strict=False)]
            if any(
                abs(a - b) >= 0.9 * step for a, b, step in zip(own[index], meant[place], steps, strict=False) if a != b
            ):
                return index
    return None


CAUSE = Cause(
    id="lr_schedule",
    kind="bug",
    check="schedule",
    symptom="The learning rate runs out early.",
    meaning=__doc__,
    fix="Step the scheduler once per optimizer update, and count its length in updates.",
    find=find,
    changes_the_gradient=False,
)
