"""A part of the gradient check: does each term of a script's loss weigh what it does in the twin?

This is read from the main runs, so it reaches the updates that no replay compares. Where one does, that one decides.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from sweepgrad.diagnosis import tolerances, wording
from sweepgrad.diagnosis.answers import Difference
from sweepgrad.diagnosis.evidence import Course, Evidence
from sweepgrad.diagnosis.evidence.loss_weights import SHORT_WINDOW, Scaled
from sweepgrad.diagnosis.evidence.sketches import alike
from sweepgrad.diagnosis.evidence.update import Update
from sweepgrad.diagnosis.evidence.weighting import Weighting, equal_despite_counts, weightings
from sweepgrad.ledger import Gap


@dataclass(frozen=True, kw_only=True)
class ScaledTerm(Difference):
    scaled: Scaled


@dataclass(frozen=True, kw_only=True)
class UnevenTerm(Difference):
    groups: str  # that weighed the same, whatever their counts


class ShortWindow(Difference):
    """It weighs less than a full one."""


def differences(evidence: Evidence) -> Iterator[Difference]:
    if (main := evidence.main) is None:
        return
    if not _gradient_says_otherwise(evidence, main):
        for scaled in main.weighed.scaled:
            term = scaled.term.terms[0] if scaled.term else None
            subject = f"the weight of the {term.key} term" if term else "the gradient"
            text = f"{subject} is {wording.times(scaled.factor, scaled.update)}"
            yield ScaledTerm(text, scaled.update.step, term.site if term else None, scaled.gap, scaled=scaled)
    for update, weighting in main.weighed.uneven:
        if uneven := uneven_term(weighting, update.step):
            yield uneven
    for course in evidence.courses:
        for update, share in course.weighed.short:
            if not (update.by_hand and evidence.agreeing_steps):  # Its own step may divide by what is left.
                yield short_window(update, course, share)


def _gradient_says_otherwise(evidence: Evidence, course: Course) -> bool:
    """The whole loss weighs more or less, and yet the gradient is no multiple of the twin's, or is the same.

    With cached features, each backward starts from the whole batch's loss and passes through only a part of it.
    """
    every = course.weighed.scaled
    if not (every and evidence.comparisons):
        return False
    first, update = evidence.comparisons[0], every[0].update
    if len(every) < len(weightings(update)) or not alike([one.factor for one in every], tolerances.LEAST_FACTOR):
        return False
    if first.outcome == "agrees":
        return update.step in evidence.agreeing_steps and first.rescaled_by(1.0)
    return first.outcome == "differs" and first.factor is None and first.factors is not None


def uneven_term(weighting: Weighting, step: int, gap: Gap | None = None) -> UnevenTerm | None:
    if not (found := equal_despite_counts(weighting)):
        return None
    groups, least, most = found
    effect = f"one unit weighs up to {most / least:.3g} times another" if least else "an empty one dilutes the rest"
    text = f"{groups} with counts from {least:.4g} to {most:.4g} weighed the same, so {effect}"
    return UnevenTerm(text, step, weighting.terms[0].site, gap, groups=groups)


def short_window(update: Update, course: Course, share: float) -> ShortWindow:
    text = (
        f"the short last window ({update.window} of {course.window} micro-batches) is weighted as a full one, so its "
        f"gradient is {share:.2f} times the reference's{course.how_seen}"
    )
    return ShortWindow(text, update.step, update.backward_site, Gap(abs(share - 1), SHORT_WINDOW))
