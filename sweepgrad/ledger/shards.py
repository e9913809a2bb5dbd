"""Under FSDP each rank sketches its own shards. Sketches add up, so their sum is the sketch of the whole."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from sweepgrad.ledger.entries import Backward, Clip, Fact, Mark, Row, Sketch
from sweepgrad.ledger.facts import Seen

OUT_OF_STEP = (
    "The parameters are sharded, and the ranks did not all run the same backwards and clips, so their parts of the "
    "gradient cannot be put together. Let every rank run the same loop."
)


def joined(ranks: list[list[Any]]) -> list[list[Any]]:
    """The entries as if each rank had held whole parameters. A row that not every rank reached is left out."""
    rows = [{(row.optimizer, row.step): row for row in entries if isinstance(row, Row)} for entries in ranks]

    def whole(entry: Any) -> Any:
        if not (isinstance(entry, Row) and entry.shards):
            return entry
        parts = [rows[rank].get((entry.optimizer, entry.step)) if rank < len(rows) else None for rank in entry.shards]
        return _row(entry, [part for part in parts if part]) if all(parts) else None

    return [[entry for entry in map(whole, entries) if entry is not None] for entries in ranks]


def _row(own: Row, parts: Sequence[Row]) -> Row | Fact:
    steps = [[event for event in row.events if not isinstance(event, Mark)] for row in parts]
    if len({tuple(map(type, events)) for events in steps}) > 1:
        return Fact(Seen.UNJUDGEABLE, OUT_OF_STEP)
    alike = zip(*steps, strict=True)
    peers = [place for place, rank in enumerate(own.shards or ()) if rank in (own.peers or ())]
    return replace(
        own,
        events=[event if isinstance(event, Mark) else _event(event, next(alike), peers) for event in own.events],
        gradient=_sum("gradient", own, parts),
        weights=_sum("weights", own, parts),
        begun=_sum_if_measured("begun", own, parts),
        stepped=_sum_if_measured("stepped", own, parts),
        ended=_sum_if_measured("ended", own, parts),
        norm=math.hypot(*(part.norm or 0.0 for part in parts)),
        shards=None,
        sharded=True,
    )


def _event(own: Backward | Clip, parts: Sequence[Any], peers: list[int]) -> Backward | Clip:
    before, after = _sum("before", own, parts), _sum("after", own, parts)
    if isinstance(own, Backward):
        reduced = any(not np.array_equal(np.split(part.before, 2)[0], np.split(part.after, 2)[0]) for part in parts)
        added = np.mean([parts[place].own for place in peers], axis=0) if peers else own.own
        synced = own.synced or (reduced and len(parts) > len(peers))
        return replace(own, before=before, own=added, after=after, synced=synced)
    norm = math.hypot(*(part.norm for part in parts)) if own.summed_later else own.norm
    return replace(own, before=before, after=after, norm=norm, summed_later=False)


def _sum(field: str, own: Any, parts: Sequence[Any]) -> Sketch:
    """All ranks' shards, and this rank's own copy of what is not sharded."""
    return sum(np.split(getattr(part, field), 2)[0] for part in parts) + np.split(getattr(own, field), 2)[1]


def _sum_if_measured(field: str, own: Row, parts: Sequence[Row]) -> Sketch | None:
    return None if any(getattr(part, field) is None for part in parts) else _sum(field, own, parts)
