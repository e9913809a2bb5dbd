"""Ranks that divide a data set's indices among them get their own shares only if they hold it in one order."""

import itertools
import operator
from dataclasses import dataclass

from sweepgrad.diagnosis.evidence import Evidence, samples
from sweepgrad.ledger import Coverage, Seen


@dataclass(frozen=True)
class Orders:
    read: int  # examples, from the start of each rank's data set
    moved: int  # of those, that another rank holds at another index. 0 if chance could explain them
    enough: bool  # were read for many to have moved, if the ranks hold the same examples


def other_orders(evidence: Evidence) -> Orders | None:
    """None unless the ranks divide the indices among them, and an index means another example on each."""
    read = [fact.value for fact in evidence.cell.facts(Seen.FIRST_EXAMPLES)]
    first = evidence.exact.first(Coverage) if evidence.exact else None
    counts = samples.covered(evidence.exact, first.dataset_size) if evidence.exact and first else None
    if len(read) < 2 or not first or not counts or counts[0] - counts[1] > len(read) * first.batch:
        return None
    own, other = min(itertools.combinations(read, 2), key=lambda pair: sum(map(operator.eq, *pair)))
    count, same = min(len(own), len(other)), sum(map(operator.eq, own, other))
    if same >= count / 2 or counts[0] > first.dataset_size + len(read) * first.batch:
        return None
    moved = len(set(own) & set(other)) - same
    twice = len(own) - len(set(own))  # A data set may hold an example twice, and then two of its shards may too.
    expected = len(own) * len(other) / first.dataset_size
    return Orders(count, moved if moved > max(3, 4 * twice, expected / 8) else 0, expected > 16 + 8 * twice)
