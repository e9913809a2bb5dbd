"""Which of a local job's cells runs next, and on which GPUs. Nothing here reads a file or starts a process.

The queue is served in order, so a large cell at its head is not passed by small ones: the machine empties for it.
"""

import itertools
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Need:
    ranks: int
    cores: int
    gpus: int


@dataclass(frozen=True)
class Ticket:
    cell: str
    place: int  # in the job. Cells that lie close together have the most in common.
    ranks: Hashable  # equal for cells that can run in the same processes
    layout: Hashable  # equal for cells that share their batches and replays there
    need: Need | None  # None: it runs alone, and sees every GPU

    @property
    def kind(self) -> Hashable:
        return self.ranks, self.need


@dataclass(frozen=True)
class Placed:
    ticket: Ticket
    gpus: tuple[str, ...] = ()  # its own, as CUDA_VISIBLE_DEVICES names them


@dataclass(frozen=True)
class Room:
    """What all running cells together may take. One cell may always run."""

    cells: int
    ranks: int  # for which there is memory
    cores: int
    gpus: tuple[str, ...] = ()

    def holds(self, needs: Sequence[Need | None]) -> bool:
        known = [need for need in needs if need]
        return len(needs) == 1 or (
            len(known) == len(needs) <= self.cells
            and sum(need.ranks for need in known) <= self.ranks
            and sum(need.cores for need in known) <= self.cores
            and sum(need.gpus for need in known) <= len(self.gpus)
        )


def sociable(needs: Iterable[Need], room: Room) -> set[Need]:
    """The needs of those cells that fit beside some other."""
    counts = Counter(needs)
    pairs = ((one, other) for one in counts for other in counts if one != other or counts[one] > 1)
    return {one for one, other in pairs if room.holds([one, other])}


def in_order(tickets: Iterable[Ticket]) -> list[Ticket]:
    """Cells of one kind follow the first of them, so that their ranks need not start twice."""
    kinds: dict[Hashable, list[Ticket]] = {}
    for ticket in tickets:
        kinds.setdefault(ticket.kind, []).append(ticket)
    return [ticket for own in kinds.values() for ticket in own]


def for_new_ranks(queue: Sequence[Ticket], running: Sequence[Placed], room: Room) -> Placed | None:
    if not queue or not room.holds([queue[0].need, *(other.ticket.need for other in running)]):
        return None
    ticket, taken = _pick(queue, running), {gpu for other in running for gpu in other.gpus}
    free = [gpu for gpu in room.gpus if gpu not in taken]
    return Placed(ticket, tuple(free[: ticket.need.gpus if ticket.need else 0]))


def for_warm_ranks(done: Ticket, queue: Sequence[Ticket], others: Sequence[Placed], room: Room) -> Ticket | None:
    """None if the ranks that have just run `done` should end. They first run what is left of its layout."""
    if not queue or not room.holds([done.need, *(other.ticket.need for other in others)]):
        return None
    if alike := [ticket for ticket in queue if ticket.layout == done.layout and ticket.kind == done.kind]:
        return min(alike, key=lambda ticket: abs(ticket.place - done.place))
    return _pick(queue, others) if queue[0].kind == done.kind else None


def _pick(queue: Sequence[Ticket], running: Sequence[Placed]) -> Ticket:
    """Of the kind at the head: the first of a layout that nobody has begun, or else the last of the longest."""
    first = list(itertools.takewhile(lambda ticket: ticket.kind == queue[0].kind, queue))
    begun = {other.ticket.layout for other in running if other.ticket.kind == queue[0].kind}
    if fresh := next((ticket for ticket in first if ticket.layout not in begun), None):
        return fresh
    left = Counter(ticket.layout for ticket in first)
    return max(first, key=lambda ticket: (left[ticket.layout], ticket.place))
