"""Compare a script's learning rates with its twin's, update by update."""

import math
from collections.abc import Sequence

from sweepgrad.diagnosis import samples
from sweepgrad.diagnosis.update import Update, distance
from sweepgrad.diagnosis.verdict import Cause, Verdict
from sweepgrad.ledger import Ledger

Rates = list[list[float]]  # for each update, of each parameter group


def judge(verdict: Verdict, cell: Ledger, updates: Sequence[Update], twin: Sequence[Update]) -> None:
    if cell.facts("schedule_follows_a_metric"):
        verdict.leave_unjudged("schedule_follows_a_metric", "The schedule after the first update: it follows a metric.")
        updates = updates[:1]
    own, meant = ([update.rows[0].lr for update in run] for run in (updates, twin))
    place = _first_difference(own, meant, range(len(own)))
    # Some frameworks hold the schedule back on a skipped step, and some do not.
    stepped = [sum(not update.rows[0].skipped for update in updates[:before]) for before in range(len(own))]
    if place is None or _first_difference(own, meant, stepped) is None:
        return
    if place and verdict.has("duplicated_samples", "uneven_window"):  # Their epochs have other lengths.
        return
    if place and verdict.has("effective_batch"):  # A schedule that goes by examples follows from the larger batch.
        size, trusted = (samples.typical([samples.examples(update) for update in run]) for run in (updates, twin))
        by_examples = [before * size // trusted for before in range(len(own))]
        if sum(other < len(meant) for other in by_examples) > 1 and _first_difference(own, meant, by_examples) is None:
            return
    rate, other = next(pair for pair in zip(own[place], meant[place], strict=False) if not _same(*pair))
    evidence = f"at update {place + 1} the learning rate is {rate:.4g}, and the twin's {other:.4g}"
    reached = next((step for step, rates in enumerate(meant, 1) if all(map(_same, rates, own[place]))), 0)
    if reached > place + 1:
        evidence += f"; the twin gets there at update {reached}"
    calls = cell.facts("scheduler_step")
    verdict.add(Cause("lr_schedule", evidence, place + 1, calls[0].site if calls else None))


def _same(own: float, meant: float) -> bool:
    return math.isclose(own, meant, rel_tol=1e-5, abs_tol=1e-12)


def _first_difference(own: Rates, meant: Rates, places: Sequence[int]) -> int | None:
    """`places`: the twin's update to hold each of the cell's against."""
    for index, place in enumerate(places):
        if max(index, place) < len(meant) and not all(map(_same, own[index], meant[place])):
            return index
    return None


def ranks_drift(updates: Sequence[Update], known_unsynced: bool) -> Cause | None:
    """Ranks must hold the same weights, and use the same learning rate, in every update."""
    for update in updates:
        first = update.rows[0]
        if other := next((row for row in update.rows if not all(map(_same, row.lr, first.lr))), None):
            evidence = f"at update {update.step} rank 0's learning rate is {max(first.lr):.4g}"
            evidence += f", and another's {max(other.lr):.4g}"
            fix = "Step the scheduler on every rank, and give it a metric that is the same on all of them."
            return Cause("lr_schedule", evidence, update.step, fix=fix)
        if max(distance(row.weights, first.weights) for row in update.rows) > 1e-5:
            if update.step == 1:
                fix = "Broadcast rank 0's weights before training, as DDP does, or build the model under one seed."
                return Cause("ranks_not_synced", "the ranks started from different weights", 1, fix=fix)
            evidence = f"the ranks' weights had parted by update {update.step}, though their gradients were the same"
            fix = "Whatever changes the weights besides the optimizer must do the same on every rank."
            return None if known_unsynced else Cause("ranks_not_synced", evidence, update.step, fix=fix)
    return None
