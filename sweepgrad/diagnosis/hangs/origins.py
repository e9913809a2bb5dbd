"""Where ranks first parted. They often go on meeting for a while, in calls that fit each other only by their size."""

from collections import Counter
from collections.abc import Callable

from sweepgrad.diagnosis.hangs.meetings import Calls, Channel
from sweepgrad.diagnosis.hangs.proofs import Meetings, Proof
from sweepgrad.ledger.collectives import Call, Collective

SYMMETRIC = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all")  # Each member has the same part in them.


def line_of(call: Call) -> tuple[str, ...]:
    place = call.collective.place
    return *place.sites, place.library or ""


def start_of_drift(channel: Channel, before: int) -> Calls | None:
    """The first of the meetings just `before` this one, to all of which ranks came after unequal numbers of batches."""
    return _start_of_a_run(
        channel, before, lambda calls: len({call.taken for call in calls.values() if call.taken}) > 1
    )


def start_of_crossing(channel: Channel, before: int) -> Calls | None:
    """Likewise for meetings from different lines, one of which has met itself before, and so is no `if` on the rank."""
    usual = _lines_that_meet_themselves(channel)

    def crossed(calls: Calls) -> bool:
        lines = set(map(line_of, calls.values()))
        return len(lines) > 1 and not lines.isdisjoint(usual)

    return _start_of_a_run(channel, before, crossed)


def _start_of_a_run(channel: Channel, before: int, holds: Callable[[Calls], bool]) -> Calls | None:
    first = before
    while first and not channel.point_to_point and holds(channel.meeting(first - 1)):
        first -= 1
    return channel.meeting(first) if first < before else None


def _lines_that_meet_themselves(channel: Channel) -> set[tuple[str, ...]]:
    return {lines.pop() for calls in _distinct(channel) if len(lines := set(map(line_of, calls))) == 1}


def _distinct(channel: Channel) -> list[tuple[Call, ...]]:
    """The first meeting of each combination of collectives. A long run has only a few."""
    first: dict[tuple[Collective, ...], tuple[Call, ...]] = {}
    for calls in channel.meetings():
        first.setdefault(tuple(call.collective for call in calls), calls)
    return list(first.values())


def silent_crossing(met: Meetings) -> Calls | None:
    """A meeting from two lines, each of which both ranks call. Two branches of one `if` look just the same."""
    for channel in met.channels:
        meetings = _distinct(channel)
        everyones = set.intersection(
            *({line_of(calls[place]) for calls in meetings} for place in range(len(channel.members)))
        )
        for calls in meetings:
            lines = set(map(line_of, calls))
            if calls[0].collective.kind in SYMMETRIC and len(lines) > 1 and lines <= everyones:
                return dict(zip(channel.members, calls, strict=True))
    return None


def odd_one(proof: Proof, calls: Calls) -> int:
    """The rank whose line is the likeliest to be at fault."""
    usual = {line_of(meeting[0]) for meeting in _distinct(proof.channel) if _before(meeting, proof)}
    alike = Counter(map(line_of, calls.values()))

    def how_ordinary(rank: int) -> tuple[object, ...]:
        place, line = calls[rank].collective.place, line_of(calls[rank])
        apart = place.condition or calls[rank].collective.handling
        return not place.sites, not apart, line in usual, place.owner is not None, alike[line], rank

    return min(calls, key=how_ordinary)


def _before(meeting: tuple[Call, ...], proof: Proof) -> bool:
    """All members came to it from one line, before they parted."""
    parted = proof.channel.meeting(proof.number).get(proof.channel.members[0])
    return len(set(map(line_of, meeting))) == 1 and (parted is None or meeting[0].number < parted.number)
