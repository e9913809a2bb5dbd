"""Pair the ranks' calls as a backend does: the n-th collective of a group's members, and a send with its receive."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from sweepgrad.ledger.collectives import Call, Collective, Trail

POINT_TO_POINT = ("send", "recv")
Calls = dict[int, Call]  # by rank


@dataclass
class Channel:
    """Calls that meet in their order: a group's collectives, or the messages from one rank to another."""

    members: list[int]
    first: Collective
    calls: dict[int, list[Call]] = field(default_factory=lambda: defaultdict(list))

    @property
    def point_to_point(self) -> bool:
        return self.first.kind in POINT_TO_POINT

    @property
    def complete(self) -> int:
        """The meetings to which every member has come."""
        return min(len(self.calls[rank]) for rank in self.members)

    def meeting(self, number: int) -> Calls:
        return {rank: self.calls[rank][number] for rank in self.members if number < len(self.calls[rank])}

    def meetings(self) -> Iterator[tuple[Call, ...]]:
        """The complete ones, in the order of `members`."""
        return zip(*(self.calls[rank] for rank in self.members), strict=False)

    def first_conflict(self) -> int | None:
        """What a rank calls after a meeting that is still open may be its answer to an error there, and is left out."""
        for number, calls in enumerate(self.meetings()):
            if not _agree(calls):
                return number
        return None if _agree(tuple(self.meeting(self.complete).values())) else self.complete


def _agree(calls: tuple[Call, ...]) -> bool:
    if len(calls) < 2:
        return True
    if calls[0].collective.kind not in POINT_TO_POINT:
        return len({call.collective.terms for call in calls}) == 1
    sent, room = (call.collective.size or 0 for call in calls)
    return sent <= room


def channels_of(trails: list[Trail]) -> list[Channel]:
    """Where a rank receives from any source, there is no telling which message went where. Those are left out."""
    channels: dict[tuple[object, ...], Channel] = {}
    from_anyone: set[tuple[object, ...]] = set()
    for rank, trail in enumerate(trails):
        known: dict[Collective, list[Call]] = {}
        for call in trail.calls:
            collective = call.collective
            if collective not in known:
                members = _members(rank, collective)
                if collective.kind == "recv" and collective.peer is None:
                    from_anyone.add((_group(collective), rank))
                key = (_group(collective), *members, collective.kind in POINT_TO_POINT, collective.tag)
                known[collective] = channels.setdefault(key, Channel(members, collective)).calls[rank]
            known[collective].append(call)
    return [
        channel
        for channel in channels.values()
        if not (channel.point_to_point and (_group(channel.first), channel.members[-1]) in from_anyone)
    ]


def _group(collective: Collective) -> tuple[object, ...]:
    return collective.setup, collective.group, collective.backend


def _members(rank: int, collective: Collective) -> list[int]:
    """A sender comes first."""
    if collective.kind not in POINT_TO_POINT:
        return collective.members
    if collective.peer is None:
        return [rank]
    return [rank, collective.peer] if collective.kind == "send" else [collective.peer, rank]
