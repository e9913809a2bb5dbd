"""Under tensor parallelism several processes share each layer and each batch. Together they count as one rank."""

from dataclasses import dataclass, replace
from typing import Any

from sweepgrad.ledger.entries import Fact, Row
from sweepgrad.ledger.facts import Seen


@dataclass
class Peer:
    """What a further process of this rank wrote. It is never on disk in this form."""

    process: int
    entries: list[Any]

    def of(self, kind: type) -> list[Any]:
        return [entry for entry in self.entries if isinstance(entry, kind)]


def as_ranks(processes: list[list[Any]]) -> list[list[Any]]:
    """The first of each group of peers stands for it. Their rows are whole by now."""
    groups = {tuple(e.peers) for entries in processes for e in entries if isinstance(e, Row) and e.peers}
    others = {group[0]: group[1:] for group in groups}
    ranks = []
    for number, entries in enumerate(processes):
        if number in others:
            peers = [Peer(other, processes[other]) for other in others[number]]
            reasons = [fact for peer in peers for fact in peer.of(Fact) if fact.name == Seen.UNJUDGEABLE]
            ranks.append([*(replace(e, peers=None) if isinstance(e, Row) else e for e in entries), *peers, *reasons])
        elif not any(number in group for group in groups):
            ranks.append(entries)
    return ranks
