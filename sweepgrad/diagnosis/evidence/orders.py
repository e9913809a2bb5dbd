"""Ranks that divide a data set's indices among them get their own shares only if they hold it in one order."""

import itertools
import operator
from dataclasses import dataclass

from sweepgrad.diagnosis.evidence import Evidence, samples
from sweepgrad.ledger import Coverage, Epoch, Seen

# In two random orders, some number of examples is expected to have moved. That must be ENOUGH, and a MARGIN times those
# that the data set holds twice. More than a FEW, and than a MARGIN-th of it, must then be seen to have moved.
FEW, ENOUGH, MARGIN = 3, 16, 8


@dataclass(frozen=True)
class Orders:
    read: int  # examples, from the start of each rank's data set
    moved: int  # of those, that another rank holds at another index. 0 if chance could explain them
    enough: bool  # were read for many to have moved, if the ranks hold the same examples


UNSEEN = Orders(0, 0, enough=False)


def other_orders(evidence: Evidence) -> Orders | None:
    """None if an index means the same example on all ranks, or if they do not divide the indices among them."""
    epoch, ranks = evidence.cell.first(Epoch), evidence.cell.world_size
    if ranks == 1 or (epoch and not epoch.dataset_size) or not (epoch or evidence.cell.facts(Seen.FIRST_EXAMPLES)):
        return None
    read = [fact.value for fact in evidence.cell.facts(Seen.FIRST_EXAMPLES) if fact.value]
    if len(read) < ranks:
        return UNSEEN
    own, other = min(itertools.combinations(read, 2), key=lambda pair: sum(map(operator.eq, *pair)))
    count, same = min(len(own), len(other)), sum(map(operator.eq, own, other))
    if same >= count / 2:
        return None
    first = evidence.exact.first(Coverage) if evidence.exact else None
    counts = samples.covered(evidence.exact, first.dataset_size) if evidence.exact and first else None
    if not (first and counts):
        return UNSEEN
    if counts[0] - counts[1] > ranks * first.batch or counts[0] > first.dataset_size + ranks * first.batch:
        return None
    moved = len(set(own) & set(other)) - same
    twice = len(own) - len(set(own))  # A data set may hold an example twice, and then two of its shards may too.
    expected = len(own) * len(other) / first.dataset_size
    by_chance = max(FEW, MARGIN / 2 * twice, expected / MARGIN)
    return Orders(count, moved if moved > by_chance else 0, expected > ENOUGH + MARGIN * twice)
