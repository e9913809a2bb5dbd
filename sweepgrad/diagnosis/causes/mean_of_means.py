"""Micro-batches or ranks with unequal counts weigh the same."""

from collections.abc import Iterator

from sweepgrad.diagnosis import wording
from sweepgrad.diagnosis.evidence import Evidence
from sweepgrad.diagnosis.evidence.weighting import Weighting, adds_up, equal_counts, equal_despite_counts, weightings
from sweepgrad.diagnosis.verdict import Cause, Finding
from sweepgrad.ledger import Gap


def find(evidence: Evidence) -> Iterator[Finding]:
    for course in evidence.courses[:1]:
        for update, weighting in course.weighed.uneven:
            yield from _from_the_counts(weighting, update.step)
    for comparison in evidence.suspects:
        update = comparison.update
        if comparison.twin is None and comparison.threshold is None and update.finite:
            for weighting in weightings(update).values():
                yield from _from_the_counts(weighting, update.step, comparison.gap)
        elif comparison.twin and comparison.factor is None and comparison.shares and not equal_counts(update):
            least, most = min(comparison.shares), max(comparison.shares)
            text = f"the micro-batches weighed the same, where the twin's gradient gives them {least:.1%} to {most:.1%}"
            yield Finding(text, update.step, update.backward_site, gap=comparison.gap, inferred=True)
    split = evidence.split
    if split and evidence.split_fails and split.fitted and adds_up(split):
        ratios = [
            max(0.0, round(fitted / weight, 6)) for fitted, weight in zip(split.fitted, split.weights, strict=True)
        ]
        text = (
            f"{wording.term(split.term)} is a mean over something other than what was counted: the pieces add up to "
            f"the whole batch only with {min(ratios):.3g} to {max(ratios):.3g} times the weights that they got"
        )
        fix = "Add count= to the Task: a function from a batch to what its mean is over (tokens, or class weights)."
        if split.term:
            fix = f"Let Task.count return {{name: count}}, and under {split.term} what that term is the mean over."
        yield Finding(text, split.step, fix=fix, gap=split.gap)


def _from_the_counts(weighting: Weighting, step: int, gap: Gap | None = None) -> Iterator[Finding]:
    if found := equal_despite_counts(weighting):
        groups, least, most = found
        effect = f"one unit weighs up to {most / least:.3g} times another" if least else "an empty one dilutes the rest"
        text = f"{groups} with counts from {least:.4g} to {most:.4g} weighed the same, so {effect}"
        fixes = {
            "ranks": "All-reduce the count before dividing by it, and multiply by the world size to undo DDP's mean.",
            "micro-steps": "Count over all micro-batches of the update before the first backward, and divide by that.",
        }
        yield Finding(text, step, weighting.terms[0].site, fixes.get(groups, ""), gap)


CAUSE = Cause(
    id="mean_of_means",
    kind="bug",
    check="gradient",
    symptom="A slightly worse loss with accumulation on ragged data.",
    meaning=__doc__,
    fix="Sum each micro-batch's loss, divide by the update's count over all micro-batches and ranks, and multiply"
    " by the world size to undo DDP's mean.",
    find=find,
)
