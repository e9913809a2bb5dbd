"""Compare a number that an optimizer has in each update, such as its learning rate, with the reference's."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from sweepgrad.diagnosis.evidence.bundle import Course, Evidence
from sweepgrad.diagnosis.evidence.chain import fed_until
from sweepgrad.diagnosis.tolerances import NO_SETTING, SAME_SETTING, WITHIN_AN_UPDATE
from sweepgrad.ledger import Role, Row

Series = list[list[float]]  # for each update, the number in each parameter group


@dataclass(frozen=True)
class Apart:
    step: int
    own: float
    meant: float

    def __str__(self) -> str:
        """With enough digits to tell the two apart."""
        digits = next(digits for digits in range(4, 18) if f"{self.own:.{digits}g}" != f"{self.meant:.{digits}g}")
        return f"{self.own:.{digits}g}, and the twin's {self.meant:.{digits}g}"


def same(own: float, meant: float) -> bool:
    return math.isclose(own, meant, rel_tol=SAME_SETTING, abs_tol=NO_SETTING)


def first_apart(evidence: Evidence, course: Course, read: Callable[[Row], list[float]]) -> Apart | None:
    main = evidence.courses[0]
    if not course.twin_updates or (evidence.data_parallel and evidence.other_batch):
        return None
    if course.shortened and len({tuple(read(update.rows[0])) for update in main.updates}) > 1:
        return None  # A shortened epoch distorts a schedule that moves within it, and the main run has shown that one.
    own, meant = ([read(update.rows[0]) for update in run] for run in (course.updates, course.twin_updates))
    place = _first_difference(own, meant, range(len(own)))
    if place is None or any(_first_difference(own, meant, other) is None for other in _other_counts(evidence, course)):
        return None
    if not course.shortened and _follows_the_data(evidence, read, place + 1):
        return None
    return Apart(place + 1, *next(pair for pair in zip(own[place], meant[place], strict=False) if not same(*pair)))


def _other_counts(evidence: Evidence, course: Course) -> list[list[int]]:
    """Other fair ways to pair the updates: for each of the cell's, the place of one of the twin's."""
    places = range(len(course.updates))
    # Some frameworks hold the schedule back on a skipped step, and some do not.
    counts = [[sum(not update.rows[0].skipped for update in course.updates[:place]) for place in places]]
    if evidence.other_batch:  # A schedule that goes by examples follows from the larger batch.
        size, meant = evidence.other_batch
        by_examples = [place * size // meant for place in places]
        if sum(place < len(course.twin_updates) for place in by_examples) > 1:
            counts.append(by_examples)
    return counts


def _follows_the_data(evidence: Evidence, read: Callable[[Row], list[float]], step: int) -> bool:
    """Given the cell's weights and examples, the twin has the cell's number in this update and in all others."""
    twin = evidence.replays.get(Role.TWIN)
    if twin is None or evidence.exact is None or not 1 < step <= fed_until(twin):
        return False
    own, meant = ([read(row) for row in run.of(Row)[: fed_until(twin)]] for run in (evidence.exact, twin))
    return _first_difference(own, meant, range(len(own))) is None


def _first_difference(own: Series, meant: Series, places: Sequence[int]) -> int | None:
    """`places`: the twin's update to hold each of the cell's against.

    A schedule that goes by the fraction of an epoch may lead or lag by less than one update, as lengths are rounded.
    """
    for index, place in enumerate(places):
        if max(index, place) >= len(meant):
            continue
        neighbours = meant[max(0, place - 1) : place + 2]
        for group, (value, other) in enumerate(zip(own[index], meant[place], strict=False)):
            step = max(abs(near[group] - other) for near in neighbours if group < len(near))
            if not same(value, other) and abs(value - other) >= WITHIN_AN_UPDATE * step:
                return index
    return None
