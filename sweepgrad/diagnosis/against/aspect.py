"""One line of the table that shows two commands side by side, and the kinds of difference that such a line can be."""

from dataclasses import dataclass

from sweepgrad.diagnosis import wording
from sweepgrad.diagnosis.answers import Aspect, Difference, Side
from sweepgrad.diagnosis.evidence import Course, Evidence

DIGITS = range(4, 18)  # from the usual number to all of a float's
FAULT_OF_THE_OTHER = "a fault of one"
MEND_THE_OTHER = "Keep this command as it is. To compare the rest, mend the other: its own verdict says how."


@dataclass(frozen=True, kw_only=True)
class Unlike(Difference):
    name: str  # of its line in the table


class OtherExamples(Unlike):
    pass


class OtherBatchSize(Unlike):
    pass


class OtherTensors(Unlike):
    pass


class OtherForward(Unlike):
    pass


class OtherStep(Unlike):
    pass


class OtherRates(Unlike):
    pass


def as_a_difference(aspect: Aspect) -> Difference | None:
    if aspect.answer != "differs" or aspect.kind is None:
        return None
    own, other = (f"{side.value}{wording.at(side.site)}" for side in (aspect.own, aspect.other))
    text = aspect.sentence.format(name=aspect.name, own=own, other=other)
    return aspect.kind(text, aspect.step, aspect.own.site, aspect.gap, name=aspect.name)


def both(value: str, sites: tuple[str | None, str | None] = (None, None)) -> tuple[Side, Side]:
    return Side(value, sites[0]), Side(value, sites[1])


def side_by_side(evidence: Evidence) -> tuple[Course, Course]:
    """Each command's own run."""
    assert evidence.main and evidence.against and evidence.against.other.main
    return evidence.main, evidence.against.other.main


def apart(own: float, other: float) -> tuple[str, str]:
    """With enough digits to tell the two apart."""
    digits = next((n for n in DIGITS if f"{own:.{n}g}" != f"{other:.{n}g}"), DIGITS[0])
    return f"{own:.{digits}g}", f"{other:.{digits}g}"
