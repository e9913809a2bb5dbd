"""Compare a number that an optimizer has in each update, such as its learning rate, with the reference's."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from sweepgrad.diagnosis import wording
from sweepgrad.diagnosis.evidence.bundle import Course, Evidence
from sweepgrad.diagnosis.evidence.chain import fed_until
from sweepgrad.diagnosis.tolerances import NO_SETTING, SAME_SETTING, WITHIN_AN_UPDATE
from sweepgrad.ledger import Model, Role, Row

Read = Callable[[Row], list[float]]  # the number in each parameter group
Series = list[float]  # one group's, in each update. NaN where it has none.


@dataclass(frozen=True)
class Apart:
    step: int
    own: float
    meant: float
    parameters: list[str]  # that it holds for; empty if that is all of them
    own_series: list[float]  # of their group, in each update
    meant_series: list[float]

    @property
    def of_which(self) -> str:
        return f" of {wording.listed(self.parameters)}" if self.parameters else ""

    def __str__(self) -> str:
        """With enough digits to tell the two apart."""
        digits = next(digits for digits in range(4, 18) if f"{self.own:.{digits}g}" != f"{self.meant:.{digits}g}")
        return f"{self.own:.{digits}g}, and the twin's {self.meant:.{digits}g}"


def same(own: float, meant: float) -> bool:
    return math.isclose(own, meant, rel_tol=SAME_SETTING, abs_tol=NO_SETTING)


def first_apart(evidence: Evidence, course: Course, read: Read, factor: float = 1.0) -> Apart | None:
    """`factor`: by which the cell's numbers are multiplied first."""
    main = evidence.courses[0]
    if not course.twin_updates or (evidence.data_parallel and evidence.other_batch):
        return None
    if course.shortened and len({repr(read(update.rows[0])) for update in main.updates}) > 1:
        return None  # A shortened epoch distorts a schedule that moves within it, and the main run has shown that one.
    pairs, found = _pairs_of_groups(main), []
    for groups, names in pairs.items():
        rows = ([update.rows[0] for update in run] for run in (course.updates, course.twin_updates))
        own, meant = _series(rows, groups, read, factor)
        place = _first_difference(own, meant, range(len(own)))
        if place is None or any(_first_difference(own, meant, way) is None for way in _other_counts(evidence, course)):
            continue
        if course.shortened or not _follows_the_data(evidence, groups, read, factor, place + 1):
            found.append(Apart(place + 1, own[place], meant[place], names if len(pairs) > 1 else [], own, meant))
    return min(found, key=lambda apart: apart.step, default=None)


def _pairs_of_groups(main: Course) -> dict[tuple[int, int], list[str]]:
    """The cell's and the twin's parameter groups that hold the same parameters, with the names of those."""
    first, other = main.updates[0].rows[0], main.twin_updates[0].rows[0] if main.twin_updates else None
    own, meant = main.ledger.first(Model), main.twin.first(Model) if main.twin else None
    pairs: dict[tuple[int, int], list[str]] = defaultdict(list)
    if own and meant and own.shapes == meant.shapes:
        for name, (optimizer, group), (_, its_group) in zip(own.names, own.groups, meant.groups, strict=True):
            if optimizer == first.optimizer:
                pairs[group, its_group].append(name)
    # Groups that are added or unfrozen later are paired by their place.
    if other and len(first.lr) == len(other.lr):
        paired = [{pair[side] for pair in pairs} for side in (0, 1)]
        most = max(len(update.rows[0].lr) for update in main.updates)
        left = [[group for group in range(most) if group not in side] for side in paired]
        pairs |= {groups: [] for groups in zip(left[0], left[1], strict=False)}
    return pairs


def _series(runs: Iterable[list[Row]], groups: tuple[int, int], read: Read, factor: float) -> tuple[Series, Series]:
    own, meant = (
        [values[group] if group < len(values) else math.nan for values in map(read, rows)]
        for rows, group in zip(runs, groups, strict=True)
    )
    return [value * factor for value in own], meant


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


def _follows_the_data(evidence: Evidence, groups: tuple[int, int], read: Read, factor: float, step: int) -> bool:
    """Given the cell's weights and examples, the twin has the cell's number in this update and in all others."""
    twin = evidence.replays.get(Role.TWIN)
    if twin is None or evidence.exact is None or not 1 < step <= fed_until(twin):
        return False
    own, meant = _series((run.of(Row)[: fed_until(twin)] for run in (evidence.exact, twin)), groups, read, factor)
    return _first_difference(own, meant, range(len(own))) is None


def _first_difference(own: Series, meant: Series, places: Sequence[int]) -> int | None:
    """`places`: the twin's update to hold each of the cell's against.

    A schedule that goes by the fraction of an epoch may lead or lag by less than one update, as lengths are rounded.
    """
    for index, place in enumerate(places):
        if max(index, place) < len(meant) and not (same(own[index], meant[place]) or math.isnan(meant[place])):
            step = max(
                abs(near - meant[place]) for near in meant[max(0, place - 1) : place + 2] if not math.isnan(near)
            )
            if abs(own[index] - meant[place]) >= WITHIN_AN_UPDATE * step:
                return index
    return None
