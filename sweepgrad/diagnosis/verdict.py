"""What checks answer, what causes find, and the verdict that resolve.py makes of them."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from sweepgrad.ledger import Gap

if TYPE_CHECKING:
    from sweepgrad.diagnosis.evidence import Evidence

Status = Literal["agrees", "differs", "unknown", "does not apply"]
ANY = ("*",)  # for Finding.unless
CLIPS = (
    "clip_before_unscale",
    "clip_each_micro",
    "clip_before_sync",
    "clip_of_a_shard",
    "ranks_not_synced",
)  # likewise


@dataclass(frozen=True)
class Remark:
    """The report shows remarks with the same `id` and `about` once. Their texts may differ only in their figures."""

    id: str
    text: str
    about: str = ""


@dataclass(frozen=True)
class Answer:
    """One check's. Unless it is not `required`, `unknown` rules out `equivalent`, and `doubts` say how to mend that."""

    status: Status
    detail: str = ""  # what was compared
    gap: Gap | None = None
    doubts: list[Remark] = field(default_factory=list)
    unjudged: list[Remark] = field(default_factory=list)  # blind spots that leave the answer standing
    required: bool = True


def unknown(id: str, text: str, about: str = "", gap: Gap | None = None) -> Answer:
    return Answer("unknown", gap=gap, doubts=[Remark(id, text, about)])


@dataclass(frozen=True)
class Finding:
    """One sighting of a cause."""

    evidence: str
    step: int
    site: str | None = None  # of the line to change
    fix: str = ""  # where the evidence calls for another than the cause's usual one
    gap: Gap | None = None  # the measurement behind it, if that is not the gradient's comparison in this update
    unless: tuple[str, ...] = ()  # the ids of causes that would explain this one away
    inferred: bool = False  # from a gradient's gap alone, which any fault that was seen to change it explains better


@dataclass(frozen=True)
class Cause:
    """A kind of fault. `find` never sees what other causes have found."""

    id: str
    kind: Literal["bug", "recipe"]
    check: str  # that it makes differ
    symptom: str  # This and the next two make its row in docs/causes.md.
    meaning: str
    fix: str
    find: Callable[[Evidence], Iterable[Finding]]
    changes_the_gradient: bool = True  # at the same weights and examples, in fp32


@dataclass(frozen=True)
class Named:
    """A cause as the result gives it."""

    id: str
    kind: str
    evidence: str
    fix: str
    step: int
    site: str | None
    lines: list[tuple[str, str]]  # each site with its text: the user's, and then a library's


@dataclass(frozen=True)
class Verdict:
    word: Literal["equivalent", "differs", "inconclusive"]
    causes: list[Named]
    answers: dict[str, Answer]
    gap: Gap | None  # of the comparison that decided
    precision_error: float | None
    notes: list[Remark]
