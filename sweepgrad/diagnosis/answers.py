"""What a check answers. A verdict is made of these alone."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from sweepgrad.ledger import Gap

Status = Literal["agrees", "differs", "unknown", "does not apply"]


@dataclass(frozen=True)
class Remark:
    """The report shows remarks with the same `id` and `about` once. Their texts may differ only in their figures."""

    id: str
    text: str
    about: str = ""


@dataclass(frozen=True)
class Difference:
    """Something that was measured to be otherwise than it must be. Each check has subclasses, for causes to explain."""

    text: str
    step: int
    site: str | None = None
    gap: Gap | None = None


@dataclass(frozen=True)
class Answer:
    """One check's. Unless it is not `required`, `unknown` rules out `equivalent`, and `doubts` say how to mend that."""

    status: Status
    detail: str = ""  # what was compared
    gap: Gap | None = None
    doubts: list[Remark] = field(default_factory=list)
    unjudged: list[Remark] = field(default_factory=list)  # blind spots that leave the answer standing
    required: bool = True
    differences: list[Difference] = field(default_factory=list)


@dataclass(frozen=True)
class Side:
    value: str
    site: str | None = None


@dataclass(frozen=True)
class Aspect:
    """One line of the table that shows a script beside another command."""

    name: str
    own: Side
    other: Side
    answer: Status
    kind: Callable[..., Difference] | None = None  # if it differs, and no other line or check stands for that
    step: int = 1
    gap: Gap | None = None
    doubt: Remark | None = None  # why it is unknown, or else a blind spot
    sentence: str = "{name}: {own}, against {other} in the other command"  # that tells of the difference


OWN_REFERENCE = Answer("does not apply", "the script is its own reference")


def unknown(id: str, text: str, about: str = "", gap: Gap | None = None) -> Answer:
    return Answer("unknown", gap=gap, doubts=[Remark(id, text, about)])


def blind_spot(id: str, text: str) -> Answer:
    """Unknown, in a way that leaves `equivalent` standing."""
    return Answer("unknown", unjudged=[Remark(id, text)], required=False)
