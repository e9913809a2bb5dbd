"""A verdict, from the checks' answers."""

from dataclasses import dataclass, field, replace
from typing import Literal

from sweepgrad.diagnosis.answers import Answer, Aspect, Remark
from sweepgrad.ledger import Gap

Word = Literal["equivalent", "differs", "inconclusive"]
STATUSES = ("differs", "unknown", "agrees", "does not apply")  # the worst first


@dataclass(frozen=True)
class NamedCause:
    """A cause as the result gives it."""

    id: str
    kind: str
    evidence: str
    fix: str
    step: int
    site: str | None
    lines: list[tuple[str, str]]  # each site with its text: the user's, and then a library's
    gap: Gap | None


@dataclass(frozen=True)
class Verdict:
    answers: dict[str, Answer]
    causes: list[NamedCause]
    precision_error: float | None
    notes: list[Remark]
    table: list[Aspect] = field(default_factory=list)  # against another command
    matched: list[tuple[str, str]] = field(default_factory=list)  # likewise: the names of paired parameters

    @property
    def word(self) -> Word:
        if any(answer.status == "differs" for answer in self.answers.values()):
            return "differs"
        return "inconclusive" if self._unknown else "equivalent"

    @property
    def gap(self) -> Gap | None:
        """Of the comparison that decided."""
        if self.word == "differs":
            return next((cause.gap for cause in self.causes if cause.gap), None)
        if self.word == "inconclusive":
            return next((answer.gap for answer in self._unknown if answer.gap), None)
        return self.answers["gradient"].gap

    @property
    def _unknown(self) -> list[Answer]:
        return [answer for answer in self.answers.values() if answer.status == "unknown" and answer.required]


def worst_of(answers: list[Answer]) -> Answer:
    """One check's answer for a script with several optimizers."""

    def badness(answer: Answer) -> tuple[int, bool, float]:
        return STATUSES.index(answer.status), not answer.required, -answer.gap.score if answer.gap else 0.0

    return replace(
        min(answers, key=badness),
        doubts=[doubt for answer in answers for doubt in answer.doubts],
        unjudged=[remark for answer in answers for remark in answer.unjudged],
    )
