"""A proof in words: where each rank is, and where they first parted."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from sweepgrad.diagnosis import wording
from sweepgrad.diagnosis.hangs import origins
from sweepgrad.diagnosis.hangs.meetings import Calls
from sweepgrad.diagnosis.hangs.proofs import Meetings, Proof
from sweepgrad.ledger.collectives import Call, Collective, Leaving, Left, Mismatch, Parting, Place, Unproven

MOST_POSITIONS = 8  # Ranks in the same position share one.
HERE = "That is where they first parted"
PEERS = {"broadcast": "from", "scatter": "from", "recv": "from", "reduce": "to", "gather": "to", "send": "to"}


class Origin(NamedTuple):
    """Where ranks first parted."""

    how: Parting
    sentence: str
    first: Calls
    suspects: Calls  # One of their lines is the one to change.


def mismatch(proof: Proof, met: Meetings) -> Mismatch:
    origin = _origin(proof)
    sentences = [by_rank(_positions(proof, met)), origin.sentence]
    rank = origins.odd_one(proof, origin.suspects)
    place = origin.suspects[rank].collective.place
    conditions = [call.collective.place.condition for call in origin.suspects.values()]
    if place.condition and (len(conditions) == 1 or len(set(conditions)) > 1):
        sentences.append(f"Rank {rank}'s call stands under `{place.texts[place.condition]}`")
    lines = [[site, place.texts[site]] for site in (*place.sites[:1], place.library) if site]
    if origin.how == Parting.CIRCLE:
        for other, trail in enumerate(met.trails):
            if trail.standstill and trail.standstill.new_group:
                rank, lines = other, trail.standstill.lines
    step = min(call.updates for call in origin.first.values()) + 1
    return Mismatch(origin.how, ". ".join(sentences), step, rank, lines)


def _positions(proof: Proof, met: Meetings) -> dict[int, str]:
    """A library's line is given where the user's would not tell the calls apart, as in trainer.train()."""
    one_line = len({tuple(call.collective.place.sites) for call in proof.calls.values()}) == 1
    positions = {rank: position(rank, met) for rank in range(len(met.trails))}
    positions |= {rank: _left(left) for rank, left in proof.gone.items()}
    return positions | {rank: f"in {_call(call, met, with_library=one_line)}" for rank, call in proof.calls.items()}


def _origin(proof: Proof) -> Origin:
    calls, lengths = proof.calls, _lengths_that_parted_them(proof)
    if drift := origins.start_of_drift(proof.channel, proof.number):
        taken = by_rank({rank: _taken(call) for rank, call in drift.items()})
        return Origin(Parting.BATCHES, f"They first parted {_after(drift)}: {taken}", drift, calls)
    if len(set(lengths.values())) > 1:
        have = by_rank({rank: f"has {length} batches" for rank, length in lengths.items()})
        return Origin(Parting.BATCHES, f"{HERE}, at the end of the shortest loader: {have}", calls, calls)
    if crossing := origins.start_of_crossing(proof.channel, proof.number):
        sentence = f"They first parted {_after(crossing)}, meeting from different lines: {_lines(crossing)}"
        return Origin(Parting.CALLS, sentence, crossing, crossing)
    if proof.how == Parting.CIRCLE:
        return Origin(proof.how, f"Each waits for another. {HERE}", calls, calls)
    several_lines = len(set(map(origins.line_of, calls.values()))) > 1 and not proof.channel.point_to_point
    return Origin(Parting.CALLS if proof.how == Parting.ARGUMENTS and several_lines else proof.how, HERE, calls, calls)


def crossing_in_doubt(calls: Calls) -> Unproven:
    text = (
        f"Whether ranks were meant to meet from different lines {_after(calls)}: {_lines(calls)}. Each of them calls "
        "both lines. That is right if the two are branches of one step, and mixes up two numbers if they are not."
    )
    return Unproven("collectives_crossed", text, likely=False)


def position(rank: int, met: Meetings) -> str:
    """Where it is now, as far as its notes tell."""
    trail, waits = met.trails[rank], met.waits_in(rank)
    still = trail.standstill
    at = f" at {still.lines[0][0]}" if still and still.lines else ""
    if trail.end and not (waits and trail.end.how == Leaving.FAILED):
        return _left(trail.end)
    if still and still.new_group:
        return f"setting up a process group{at}"
    if waits:
        return f"in {_call(waits[1], met)}"
    return f"in no collective{at}" + (f", and made its last {_updates(trail.calls[-1].updates)}" if trail.calls else "")


def by_rank(texts: Mapping[int, str]) -> str:
    """ "ranks 0 and 2 are in a barrier; rank 1 has ended". A text that begins with "has" needs no "is"."""
    sharing = defaultdict(list)
    for rank, text in sorted(texts.items()):
        sharing[text].append(rank)
    parts = []
    for text, some in list(sharing.items())[:MOST_POSITIONS]:
        if text.startswith("has "):
            parts.append(f"{named(some)} {'has' if len(some) == 1 else 'have'} {text.removeprefix('has ')}")
        else:
            parts.append(f"{named(some)} {'is' if len(some) == 1 else 'are'} {text}")
    if rest := [rank for some in list(sharing.values())[MOST_POSITIONS:] for rank in some]:
        parts.append(f"{named(rest)} elsewhere")
    return "; ".join(parts)


def named(ranks: list[int]) -> str:
    """ "ranks 0 to 6 and 8"."""
    return wording.updates(ranks).replace("update", "rank")


def _lengths_that_parted_them(proof: Proof) -> dict[int, int]:
    """Those of the ranks' loaders, if one has taken more batches than another has."""
    lengths = {rank: call.collective.batches for rank, call in proof.calls.items()}
    lengths |= {rank: left.batches for rank, left in proof.gone.items()}
    known = {rank: length for rank, length in lengths.items() if length}
    return known if known and any(call.taken > min(known.values()) for call in proof.calls.values()) else {}


def _call(call: Call, met: Meetings, with_library: bool = False) -> str:
    collective, place = call.collective, call.collective.place
    inside = f", in {place.library}," if with_library and place.sites and place.library else ""
    text = f"{_name(collective)}{_group(collective, met)}{_at(place)}{inside} {_updates(call.updates)}"
    return text + _handling(collective.handling)


def _name(collective: Collective) -> str:
    place = collective.place
    of_objects = place.function and "object" in place.function
    text = str(place.function) if of_objects else collective.kind
    if collective.operation not in (None, "SUM"):
        text += f" ({collective.operation})"
    if collective.values is not None and not of_objects:
        text += f" {'into' if collective.kind == 'all_gather' else 'of'} {collective.values} {collective.dtype}"
    if collective.peer is not None:
        text += f" {PEERS[collective.kind]} rank {collective.peer}"
    return f"{place.owner}'s {text}" if place.owner else text


def _group(collective: Collective, met: Meetings) -> str:
    """It is named only if there are several."""
    if len({(channel.first.group, *channel.first.members) for channel in met.channels}) == 1:
        return ""
    return f" in group {collective.group} ({named(collective.members)})"


def _at(place: Place) -> str:
    sites = place.sites or ([place.library] if place.library else [])
    return f" at {' from '.join(sites)}" if sites else ""


def _left(left: Left) -> str:
    what = {
        Leaving.DESTROYED: f"called destroy_process_group(){_at(left.place)}",
        Leaving.ENDED: "ended the script",
        Leaving.STOPPED: "been stopped",
        Leaving.FAILED: "failed",
    }
    return f"has {what[Leaving(left.how)]} {_updates(left.updates)}{_handling(left.handling)}"


def _handling(error: str | None) -> str:
    return f', while handling "{error}"' if error else ""


def _taken(call: Call) -> str:
    batches = call.collective.batches
    return f"at batch {call.taken}" + (f" of {batches}" if batches else "")


def _lines(calls: Calls) -> str:
    return by_rank({rank: f"in {_name(call.collective)}{_at(call.collective.place)}" for rank, call in calls.items()})


def _after(calls: Calls) -> str:
    return _updates(min(call.updates for call in calls.values()))


def _updates(count: int) -> str:
    return f"after {count} update{'' if count == 1 else 's'}"
