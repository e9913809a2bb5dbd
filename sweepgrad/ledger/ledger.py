"""The entries of one run."""

from collections.abc import Iterable
from typing import Any, TypeVar

from sweepgrad.ledger import peers, shards
from sweepgrad.ledger.entries import Fact
from sweepgrad.ledger.facts import Seen

T = TypeVar("T")


class Ledger:
    """Each rank's entries, in the order in which it wrote them."""

    def __init__(self, ranks: Iterable[Iterable[Any]]) -> None:
        self.ranks = peers.as_ranks(shards.joined([list(entries) for entries in ranks]))

    @property
    def world_size(self) -> int:
        return len(self.ranks)

    @property
    def processes(self) -> int:
        """More than the ranks, under tensor parallelism."""
        return sum(1 + len(self.of(peers.Peer, rank)) for rank in range(self.world_size))

    def of(self, kind: type[T], rank: int = 0) -> list[T]:
        return [found for found in self.ranks[rank] if isinstance(found, kind)]

    def first(self, kind: type[T]) -> T | None:
        return next(iter(self.of(kind)), None)

    def across(self, kind: type[T]) -> list[tuple[T, ...]]:
        """The n-th entry of every rank, for each n that all ranks reached."""
        return list(zip(*(self.of(kind, rank) for rank in range(self.world_size)), strict=False))

    def facts(self, name: Seen) -> list[Fact]:
        return [e for entries in self.ranks for e in entries if isinstance(e, Fact) and e.name == name]

    def fact(self, name: Seen) -> Fact | None:
        """The first of that name, on any rank."""
        return next(iter(self.facts(name)), None)
