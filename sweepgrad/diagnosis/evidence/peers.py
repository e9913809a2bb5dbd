"""Do the processes that share a model by tensor parallelism hold the same batch, and the same copies?"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from sweepgrad.diagnosis import tolerances
from sweepgrad.diagnosis.evidence.sketches import distance
from sweepgrad.ledger import Epoch, Fact, Gap, Ledger, Peer, Row, Seen

SAME_INPUT = 1e-2  # A replicated tensor may have been computed on each GPU, in half precision.


@dataclass(frozen=True)
class UnlikeBatches:
    step: int
    site: str | None  # of the loader, if there is one
    taken_for_one: bool  # The script treats what each has made of its own batch as one replicated tensor.


def _pairs(ledger: Ledger) -> Iterator[tuple[int, Peer, Row, Row]]:
    """Each rank's rows, beside those of each of its peers."""
    for rank in range(ledger.world_size):
        for peer in ledger.of(Peer, rank):
            theirs = {(row.optimizer, row.step): row for row in peer.of(Row)}
            own = (row for row in ledger.of(Row, rank) if (row.optimizer, row.step) in theirs)
            yield from ((rank, peer, row, theirs[row.optimizer, row.step]) for row in own)


def other_batches(ledger: Ledger) -> UnlikeBatches | None:
    for rank, peer, own, other in _pairs(ledger):
        if _inputs(own) != _inputs(other):
            claims = zip(_claims(ledger.of(Fact, rank)), _claims(peer.of(Fact)), strict=False)
            sites = [*(epoch.made_at for epoch in ledger.of(Epoch, rank)), *(one.site for one in own.backwards)]
            site = next(iter(sites), None)
            # Peers that took one batch at first are meant to go on so.
            return UnlikeBatches(own.step, site, own.step > 1 or any(distance(*pair) > SAME_INPUT for pair in claims))
    return None


def _inputs(row: Row) -> list[list[int]]:
    return [piece.inputs for backward in row.backwards for piece in backward.pieces]


def _claims(facts: list[Fact]) -> list[np.ndarray]:
    return [np.array(fact.value[1]) for fact in facts if fact.name == Seen.REPLICATED]


def parted(ledger: Ledger) -> tuple[Row, Gap] | None:
    """The first update that began with other values in the parameters that are not split."""
    gaps = ((own, Gap(_apart(own, other), tolerances.SAME_WEIGHTS)) for *_, own, other in _pairs(ledger))
    return min((pair for pair in gaps if pair[1].score > 1), key=lambda pair: pair[0].step, default=None)


def _apart(own: Row, other: Row) -> float:
    pairs = (own.weights, other.weights), (own.on_every_peer, other.on_every_peer)
    return max(distance(theirs, ours) for ours, theirs in pairs if ours is not None and theirs is not None)
