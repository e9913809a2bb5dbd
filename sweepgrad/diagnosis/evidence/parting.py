"""Where two runs part within an update whose gradients differ, from the replays that take it apart."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from sweepgrad.diagnosis import tolerances
from sweepgrad.diagnosis.evidence.chain import fed_updates
from sweepgrad.diagnosis.evidence.comparison import Comparison
from sweepgrad.diagnosis.evidence.sketches import distance, length, multiple
from sweepgrad.ledger import Ledger, Role, Sketch, Trace

MOST_OF_THE_GAP = 0.5


@dataclass(frozen=True)
class InTheForward:
    name: str  # such as "the input of head"
    site: str | None


@dataclass(frozen=True)
class Parting:
    """None where a replay that would tell was not run."""

    same_first: bool | None = None  # Given rank 0's first micro-batch alone, the twin computed what the rank did.
    same_last: bool | None = None  # Likewise, given the last rank's last.
    same_share: bool | None = None  # Likewise, given all of a rank's examples.
    grows_with_the_batch: bool = False  # Copies of one micro-batch gave another gradient, by about as much as the gap.
    mixes_at: InTheForward | None = None  # the first at which an example's values depend on the batch around it
    differs_at: InTheForward | None = None  # the first at which one micro-batch gives other values than in the twin
    traced: bool = False  # Both forwards of that micro-batch were followed.

    @property
    def same_micro_batches(self) -> bool:
        return bool(self.same_first) and self.same_last is not False


def find(found: Comparison, replays: Mapping[str, Ledger]) -> Parting:
    roles = (Role.EXACT_AGAIN, Role.PIECE, Role.LAST_PIECE, Role.COPIES, Role.SHARE)
    own, piece, last, copies, share = (fed_updates(replays.get(role)).get(found.step) for role in roles)
    traces = {role: trace for role, run in replays.items() if (trace := run.first(Trace)) and trace.step == found.step}
    mixes_at = _first(traces.get(Role.EXACT_AGAIN), traces.get(Role.TWIN_AGAIN), lambda trace: trace.heads)
    mixes_at = mixes_at or _first(traces.get(Role.PIECE), traces.get(Role.COPIES), _sizes)
    if own is None or piece is None:
        return Parting(mixes_at=mixes_at)
    growth = length(copies.fit.unclipped - piece.fit.unclipped) if copies else 0.0
    return Parting(
        same_first=_parallel(found, own.backwards[0][0].own, piece.own_sums[0]),
        same_last=_parallel(found, own.backwards[-1][-1].own, last.own_sums[0]) if last else None,
        same_share=_parallel(found, own.own_sums[0], share.own_sums[0]) if share else None,
        grows_with_the_batch=growth > MOST_OF_THE_GAP * length(found.got - found.expected),
        mixes_at=mixes_at,
        differs_at=_first(traces.get(Role.EXACT_AGAIN), traces.get(Role.PIECE), lambda trace: trace.sketches, True),
        traced=Role.EXACT_AGAIN in traces and Role.PIECE in traces,
    )


def _parallel(found: Comparison, own: Sketch, other: Sketch) -> bool | None:
    if own.shape != other.shape:
        return None
    telling = replace(found, parts=[*found.telling, *found.out])
    return multiple(telling.balanced(own), telling.balanced(other))[1] < tolerances.SAME_VALUES


def _sizes(trace: Trace) -> list[Sketch]:
    return [np.array([size]) for size in trace.sizes]


def _first(
    own: Trace | None, other: Trace | None, read: Callable[[Trace], list[Sketch]], or_another_module: bool = False
) -> InTheForward | None:
    if own is None or other is None:
        return None
    for number, (values, meant) in enumerate(zip(read(own), read(other), strict=False)):
        place = InTheForward(own.places[number], own.sites[number])
        if place.name != other.places[number]:
            other_module = replace(place, name=f"{place.name}, where the twin has {other.places[number]}")
            return other_module if or_another_module else None
        if values.shape == meant.shape and distance(values, meant) > tolerances.SAME_VALUES:
            return place
    return None
