"""The ways to prove a mismatch. None rests on how long a rank takes, so a slow one proves nothing."""

from collections import deque
from dataclasses import dataclass, field

from sweepgrad.diagnosis.hangs.meetings import Calls, Channel, channels_of
from sweepgrad.ledger.collectives import Call, Leaving, Left, Parting, Trail

STILL_S = 2  # at one instruction, before a rank counts as waiting there


@dataclass(frozen=True)
class Proof:
    how: Parting
    calls: Calls  # at which the ranks part
    channel: Channel  # of the first of those
    number: int  # of that meeting in its channel
    gone: dict[int, Left] = field(default_factory=dict)  # the members that will never come to it


class Meetings:
    """All ranks' trails at one moment."""

    def __init__(self, trails: list[Trail]) -> None:
        self.trails, self.channels = trails, channels_of(trails)
        self.open = [channel for channel in self.channels if channel.meeting(channel.complete)]
        self.live = [rank for rank, trail in enumerate(trails) if not trail.end]
        self.stopped = [rank for rank, trail in enumerate(trails) if trail.end and trail.end.how == Leaving.STOPPED]
        self.failed = [rank for rank, trail in enumerate(trails) if trail.end and trail.end.how == Leaving.FAILED]

    def conflict(self) -> Proof | None:
        """Members of a group came to one meeting with different calls. That is wrong whatever follows."""
        found = [(channel, number) for channel in self.channels if (number := channel.first_conflict()) is not None]
        if not found:
            return None
        channel, number = min(found, key=lambda pair: _when(pair[0].meeting(pair[1])))
        calls = channel.meeting(number)
        same_kind = channel.point_to_point or len({call.collective.kind for call in calls.values()}) == 1
        return Proof(Parting.ARGUMENTS if same_kind else Parting.CALLS, calls, channel, number)

    def abandoned(self, messages_too: bool) -> Proof | None:
        """A member has ended, or destroyed its group, without coming to a meeting.

        A receive that nobody answers is a fault only if it is waited for, so the caller decides on `messages_too`.
        Once a rank has been stopped, others may end only because of that.
        """
        if self.stopped:
            return None
        for channel in sorted(self.open, key=lambda channel: _when(channel.meeting(channel.complete))):
            calls = channel.meeting(channel.complete)
            gone = {rank: left for rank in channel.members if rank not in calls and (left := self._left(rank, channel))}
            if gone and (messages_too or not channel.point_to_point):
                return Proof(Parting.GONE, calls, channel, channel.complete, gone)
        return None

    def _left(self, rank: int, channel: Channel) -> Left | None:
        trail = self.trails[rank]
        return None if rank in self.failed else next(iter(trail.destroyed[channel.first.setup :]), trail.end)

    def deadlock(self) -> Proof | None:
        """No rank can move, so none will ever come to the meetings that are open."""
        if self.stopped or self.failed:
            return None
        if self.all_wait():
            waiting = {rank: found for rank in self.live if (found := self.waits_in(rank))}
            calls, channel = {rank: call for rank, (_, call) in waiting.items()}, waiting[min(waiting)][0]
            return self.abandoned(messages_too=True) or Proof(Parting.CIRCLE, calls, channel, channel.complete)
        return self._crossed_on_the_gpus()

    def all_wait(self) -> bool:
        """Each rank has ended or waits for another, and one of them in a collective."""
        return all(map(self._waits, self.live)) and any(map(self.waits_in, self.live))

    def waits_in(self, rank: int) -> tuple[Channel, Call] | None:
        """Of its calls to which another member has not come, the last that is the first such in its channel."""
        own = [(channel, call) for channel in self.open if (call := channel.meeting(channel.complete).get(rank))]
        return max(own, key=lambda pair: pair[1].number, default=None)

    def _waits(self, rank: int) -> bool:
        still, found = self.trails[rank].standstill, self.waits_in(rank)
        if still is None or not still.waits or still.seconds < STILL_S:
            return False
        if still.new_group:
            others = (self.trails[member].standstill for member in still.new_group)
            return any(other is None or other.new_group != still.new_group for other in others)
        return found is not None and (still.idle or found[1].collective.backend == "nccl")

    def _crossed_on_the_gpus(self) -> Proof | None:
        """NCCL only queues a call. So all ranks may have made all calls, in orders that no GPU can get through."""
        if not all(trail.standstill and trail.standstill.seconds >= STILL_S for trail in self.trails):
            return None
        queues = [self._queue(rank) for rank in range(len(self.trails))]
        while rank_that_can := [rank for rank, queue in enumerate(queues) if queue and _can_end(*queue[0], queues)]:
            for rank in rank_that_can:
                queues[rank].popleft()
        if not all(queues):
            return None
        calls = {rank: queue[0][0].calls[rank][queue[0][1]] for rank, queue in enumerate(queues)}
        return Proof(Parting.CIRCLE, calls, *queues[0][0])

    def _queue(self, rank: int) -> deque[tuple[Channel, int]]:
        """The meetings that hold up its GPU, in the order of its calls."""
        held = [
            (call.number, channel, number)
            for channel in self.channels
            for number, call in enumerate(channel.calls.get(rank, ()))
            if call.collective.holds_the_gpu
        ]
        return deque((channel, number) for _, channel, number in sorted(held, key=lambda one: one[0]))


def _can_end(channel: Channel, number: int, queues: list[deque[tuple[Channel, int]]]) -> bool:
    """Every member has made its call, and has nothing queued before it."""
    calls = channel.meeting(number)
    for rank, call in calls.items():
        if call.collective.holds_the_gpu and queues[rank]:
            next_channel, next_number = queues[rank][0]
            if next_channel.calls[rank][next_number].number < call.number:
                return False
    return len(calls) == len(channel.members)


def _when(calls: Calls) -> tuple[int, int]:
    return min((call.updates, call.number) for call in calls.values())
