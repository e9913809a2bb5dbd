"""Is the learning rate the reference's, update by update?"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from sweepgrad.diagnosis.answers import OWN_REFERENCE, Answer, Difference, Remark, blind_spot
from sweepgrad.diagnosis.evidence import Course, Evidence, series
from sweepgrad.ledger import Seen


class RateByRank(Difference):
    pass


@dataclass(frozen=True, kw_only=True)
class OtherRate(Difference):
    course: Course | None = None  # of a script
    apart: series.Apart | None = None


def differences(evidence: Evidence) -> Iterator[Difference]:
    for course in evidence.courses:
        yield from _between_ranks(evidence, course)
        judged = replace(course, updates=course.updates[:1]) if _follows_a_metric(course) else course
        if apart := series.first_apart(evidence, judged, lambda row: row.lr, evidence.made_up_for):
            text = f"at update {apart.step} the learning rate{apart.of_which} is {apart}"
            yield OtherRate(text, apart.step, course=course, apart=apart)
    if evidence.batches and evidence.reference_batches and not evidence.other_batch:
        for step, (own, meant) in enumerate(zip(evidence.batches.lr, evidence.reference_batches.lr, strict=False), 1):
            if not series.same(own, meant):
                yield OtherRate(
                    f"at update {step} the learning rate is {own:.3g}, and the reference's {meant:.3g}", step
                )
                return


def _follows_a_metric(course: Course) -> bool:
    return bool(course.ledger.fact(Seen.SCHEDULE_FOLLOWS_A_METRIC))


def _between_ranks(evidence: Evidence, course: Course) -> Iterator[Difference]:
    for update in course.updates:
        first = update.rows[0]
        if other := next((row for row in update.rows if not all(map(series.same, row.lr, first.lr))), None):
            text = f"at update {update.step} rank 0's learning rate is {max(first.lr):.4g}"
            text += f", and another's {max(other.lr):.4g}"
            yield RateByRank(text, update.step, evidence.site(Seen.SCHEDULER_STEP) or first.site)
            return


def otherwise(evidence: Evidence) -> Answer:
    if evidence.own_reference:
        return OWN_REFERENCE
    if (main := evidence.main) is None:
        if evidence.batches is None or evidence.reference_batches is None:
            # A task's schedule is sweepgrad's own, and the examples check tells of a missing reference.
            return Answer("unknown", required=False)
        return Answer("agrees", f"in {min(len(evidence.batches.lr), len(evidence.reference_batches.lr))} updates")
    if not main.twin_updates:
        return Answer("unknown")
    if not main.updates[0].rows[0].lr:
        text = "The learning rate after the updates whose moves were compared: no optimizer holds it."
        return blind_spot("no_learning_rate", text)
    if _follows_a_metric(main):
        text = "The schedule after the first update: it follows a metric."
        return Answer("agrees", "in the first update", unjudged=[Remark("schedule_follows_a_metric", text)])
    return Answer("agrees", f"in {min(len(main.updates), len(main.twin_updates))} updates")
