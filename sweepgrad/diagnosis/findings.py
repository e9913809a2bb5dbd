"""What a cause says about a difference."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, Literal

from sweepgrad.diagnosis.answers import Difference
from sweepgrad.diagnosis.evidence import Evidence
from sweepgrad.ledger import Gap

# For Finding.unless
ANY = ("*",)
CLIPS = ("clip_before_unscale", "clip_each_micro", "clip_before_sync", "clip_of_a_shard", "ranks_not_synced")
OTHER_EPOCHS = ("samples_dropped", "duplicated_samples", "uneven_window")


@dataclass(frozen=True)
class Finding:
    evidence: str
    step: int
    site: str | None = None  # of the line to change
    fix: str = ""  # where the evidence calls for another than the cause's usual one
    gap: Gap | None = None  # the measurement behind it, if that is not the gradient's comparison in this update
    unless: tuple[str, ...] = ()  # the ids of causes that would explain this one away
    inferred: bool = False  # from a gradient's gap alone, which any fault that was seen to change it explains better
    joins: bool = False  # It is told together with the cause's other findings that do, and names its own line.


def as_measured(difference: Difference, fix: str = "", unless: tuple[str, ...] = ()) -> Finding:
    """For a difference that speaks for itself."""
    return Finding(difference.text, difference.step, difference.site, fix, difference.gap, unless)


def inferred(difference: Difference, evidence: str, site: str | None = None, fix: str = "") -> Finding:
    """For an account that fits a gradient's gap."""
    return Finding(evidence, difference.step, site or difference.site, fix, difference.gap, inferred=True)


def plainly(fix: str = "", unless: tuple[str, ...] = ()) -> Callable[[Evidence, Difference], list[Finding]]:
    """Explains every difference of a kind by what was measured."""
    return lambda _, difference: [as_measured(difference, fix, unless)]


def each_named(fixes: dict[str, str], unless: tuple[str, ...] = ()) -> Callable[[Evidence, Any], list[Finding]]:
    """Explains what differs from another command by what was measured. `fixes` go by the line of the table."""
    return lambda _, unlike: [replace(as_measured(unlike, fixes.get(unlike.name, ""), unless), joins=True)]


@dataclass(frozen=True)
class Cause:
    """A kind of fault. It is asked only about what a check has found, and never sees what other causes say."""

    id: str
    kind: Literal["bug", "recipe"]
    check: str  # in which it usually shows. This and the next three make its row in docs/verdicts.md.
    symptom: str
    meaning: str
    fix: str
    explains: dict[type[Difference], Callable[[Evidence, Any], Iterable[Finding]]]
    changes_the_gradient: bool = True  # at the same weights and examples, in fp32
    fix_against: str = ""  # in place of `fix`, where the reference is another command
