"""Micro-batches or ranks with unequal counts weigh the same."""

from collections.abc import Iterator

from sweepgrad.diagnosis import wording
from sweepgrad.diagnosis.checks.gradient import OffTheReplay, OffTheTwin
from sweepgrad.diagnosis.checks.loss_terms import UnevenTerm, uneven_term
from sweepgrad.diagnosis.checks.splitting import NotTheWhole
from sweepgrad.diagnosis.evidence import Evidence
from sweepgrad.diagnosis.evidence.weighting import adds_up, equal_counts, weightings
from sweepgrad.diagnosis.findings import Cause, Finding, as_measured, inferred

FIXES = {
    "ranks": "All-reduce the count before dividing by it, and multiply by the world size to undo DDP's mean.",
    "micro-steps": "Count over all micro-batches of the update before the first backward, and divide by that.",
}


def _from_the_counts(evidence: Evidence, term: UnevenTerm) -> Iterator[Finding]:
    yield as_measured(term, FIXES.get(term.groups, ""))


def _in_a_trial(evidence: Evidence, off: OffTheReplay) -> Iterator[Finding]:
    if off.found.threshold is None and off.found.update.finite:
        for weighting in weightings(off.found.update).values():
            if term := uneven_term(weighting, off.step, off.gap):
                yield from _from_the_counts(evidence, term)


def _from_the_shares(evidence: Evidence, off: OffTheTwin) -> Iterator[Finding]:
    found = off.found
    if found.factor is None and found.shares and not equal_counts(found.update) and not found.update.edited:
        least, most = min(found.shares), max(found.shares)
        yield inferred(
            off, f"the micro-batches weighed the same, where the twin's gradient gives them {least:.1%} to {most:.1%}"
        )


def _in_the_split_check(evidence: Evidence, apart: NotTheWhole) -> Iterator[Finding]:
    split = apart.split
    if split.fitted and adds_up(split):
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


CAUSE = Cause(
    id="mean_of_means",
    kind="bug",
    check="gradient",
    symptom="A slightly worse loss with accumulation on ragged data.",
    meaning=__doc__,
    fix="Sum each micro-batch's loss, divide by the update's count over all micro-batches and ranks, and multiply"
    " by the world size to undo DDP's mean.",
    explains={
        UnevenTerm: _from_the_counts,
        OffTheReplay: _in_a_trial,
        OffTheTwin: _from_the_shares,
        NotTheWhole: _in_the_split_check,
    },
)
