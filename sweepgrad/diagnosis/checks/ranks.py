"""Do all ranks make the same collectives, and hold the same weights? How they get those does not matter."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from sweepgrad.diagnosis import tolerances, wording
from sweepgrad.diagnosis.answers import Answer, Difference, Remark
from sweepgrad.diagnosis.evidence import Evidence, peers, windows
from sweepgrad.diagnosis.evidence.sketches import distance
from sweepgrad.diagnosis.evidence.update import Update
from sweepgrad.ledger import Batches, Gap, Ledger, Row, Seen, Sketch
from sweepgrad.ledger.collectives import Mismatch, Unproven


class NeverJoined(Difference):
    pass


class NeverStepped(Difference):
    pass


class OtherBatches(Difference):
    """Of ranks that share each layer."""


class NeverReduced(Difference):
    pass


@dataclass(frozen=True, kw_only=True)
class Parted(Difference):
    """Their weights."""

    unsynced: Update | None = None  # the update before, if their gradients differed in it
    at_the_start: bool = False
    among_peers: bool = False


@dataclass(frozen=True, kw_only=True)
class Mismatched(Difference):
    """Their collectives."""

    how: str


def differences(evidence: Evidence) -> Iterator[Difference]:
    for found in evidence.cell.of(Mismatch):
        yield Mismatched(found.text, found.step, " > ".join(site for site, _ in found.lines) or None, how=found.how)
    if evidence.never_joined:
        ranks = evidence.cell.world_size
        yield NeverJoined(f"the script never joined a process group, so its {ranks} ranks each trained alone", 1)
    yield from _never_stepped(evidence.cell)
    if update := next((update for update, _ in evidence.flows if update.never_reduced), None):
        text = "no backward reduced its gradient to the shards, so the optimizer got none"
        yield NeverReduced(text, update.step, update.backward_site)
    if evidence.main and (parted := _parted(evidence.main.updates) or _parted(windows.updates_of(evidence.exact))):
        yield parted
    yield from _parted_in_a_task(evidence)
    yield from _among_peers(evidence.cell)


def _among_peers(cell: Ledger) -> Iterator[Difference]:
    if found := peers.other_batches(cell):
        if found.taken_for_one:
            text = f"the ranks that share each layer did not take the same batch in update {found.step}"
            yield OtherBatches(f"{text}, so the model mixed parts of different examples", found.step, found.site)
    elif parted := peers.parted(cell):
        row, gap = parted
        text = "the ranks that share each layer hold other values in a parameter that is not split"
        site = row.site if row.step > 1 else None
        yield Parted(text, max(1, row.step - 1), site, gap, at_the_start=row.step == 1, among_peers=True)


def _apart(weights: list[Sketch]) -> float:
    return max(distance(own, weights[0]) for own in weights)


def _parted(updates: list[Update]) -> Parted | None:
    """Each update shows the weights that the one before has left. A replay also has those after its last."""
    before: Update | None = None
    for update in updates:
        ended = [row.ended for row in update.rows if row.ended is not None]
        for weights, cause in (([row.weights for row in update.rows], before), (ended, update)):
            unsynced = cause if cause and cause.step >= update.step - 1 and not cause.synced else None
            gap = Gap(
                _apart(weights) if weights else 0.0, tolerances.SAME_BITS if unsynced else tolerances.SAME_WEIGHTS
            )
            if gap.score > 1:
                return _describe(update, cause, unsynced, gap)
        before = update
    return None


def _describe(update: Update, cause: Update | None, unsynced: Update | None, gap: Gap) -> Parted:
    if cause is None:
        return Parted("the ranks started from different weights", update.step, gap=gap, at_the_start=True)
    if unsynced:
        gap = Gap(_apart([row.gradient for row in unsynced.rows]), unsynced.tolerance)
        text = f"the {update.ranks} ranks stepped with different gradients, and their weights parted"
        return Parted(text, unsynced.step, gap=gap, unsynced=unsynced)
    text = f"the ranks' weights had parted after update {cause.step}, though their gradients were the same"
    return Parted(text, cause.step, cause.rows[0].site, gap)


def _never_stepped(cell: Ledger) -> Iterator[Difference]:
    """A rank whose weights changed all the same may have been sent them."""
    steps = next(filter(None, (cell.of(Row, rank) for rank in range(cell.world_size))), [])
    if len(steps) < 2 or np.array_equal(steps[0].weights, steps[-1].weights):
        return
    for rank, entries in enumerate(cell.ranks):
        if fact := Ledger([entries]).fact(Seen.NEVER_STEPPED):
            backwards, changed = fact.value
            if not changed:
                text = f"rank {rank} never stepped in {backwards} backwards, so it kept its first weights"
                yield NeverStepped(text, 1, steps[0].site)


def _parted_in_a_task(evidence: Evidence) -> Iterator[Difference]:
    """Whatever did it, and in whichever update."""
    last, batches = [fact.value for fact in evidence.cell.facts(Seen.LAST_WEIGHTS)], evidence.cell.first(Batches)
    gap = Gap(_apart(last) if last else 0.0, tolerances.SAME_WEIGHTS)
    if batches and gap.score > 1:
        text = f"after update {batches.updates}, the ranks' weights were {wording.share(gap.error)} apart"
        yield Parted(text, batches.updates, gap=gap)


def otherwise(evidence: Evidence) -> Answer:
    if evidence.cell.processes == 1:
        return Answer("does not apply", "there is one")
    if evidence.main:
        every = [[row.weights for row in update.rows] for update in evidence.main.updates]
    elif last := [fact.value for fact in evidence.cell.facts(Seen.LAST_WEIGHTS)]:
        every = [last]
    elif evidence.cell.fact(Seen.BLOCKS):
        return Answer("does not apply", "each holds its own shard")
    else:
        return Answer("unknown")
    answer = Answer("agrees", "the weights on each rank", Gap(max(map(_apart, every)), tolerances.SAME_WEIGHTS))
    unproven = evidence.cell.of(Unproven)
    if doubts := [Remark(found.id, found.text) for found in unproven if found.likely]:
        return Answer("unknown", doubts=doubts)
    return replace(answer, unjudged=[Remark(found.id, found.text) for found in unproven])
