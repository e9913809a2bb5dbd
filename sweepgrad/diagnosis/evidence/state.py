"""Compare what a script holds beside its optimizer's parameters with what its fed twin holds."""

from collections.abc import Mapping
from dataclasses import dataclass

from sweepgrad.diagnosis.evidence.sketches import distance, length
from sweepgrad.diagnosis.tolerances import BUFFER_NOISE, SAME_WEIGHTS, STATE, STATE_ROUNDING
from sweepgrad.ledger import Begun, Fed, Gap, Held, Ledger, Role, Row


@dataclass(frozen=True)
class StateGap:
    name: str
    step: int
    buffer: bool
    gap: Gap  # between how far the two have moved
    moved: float  # the cell's distance from the start, over the twin's


def changed_before_the_step(replays: Mapping[str, Ledger]) -> Gap | None:
    """How far the weights had parted at the first step, if the twin and every rank began that update with the same."""
    runs = [replays[role] for role in (Role.EXACT, Role.TWIN) if role in replays]
    begun = [entry.weights for run in runs for ranks in run.across(Begun) for entry in ranks]
    rows = [row for run in runs for ranks in run.across(Row)[:1] for row in ranks if row.step == 1]
    if len(runs) < 2 or len(begun) != len(rows) or not any(fed.step == 1 for fed in runs[1].of(Fed)):
        return None
    if any(distance(weights, begun[0]) > SAME_WEIGHTS for weights in begun):
        return None
    if any(row.weights.shape != rows[0].weights.shape for row in rows):
        return None
    gap = Gap(max(distance(row.weights, rows[0].weights) for row in rows), SAME_WEIGHTS)
    return gap if gap.score > 1 else None


def compare(replays: Mapping[str, Ledger]) -> list[StateGap] | None:
    """After each of the first updates, for all that began alike. None if the twin did not follow the cell so far."""
    if Role.EXACT not in replays or Role.TWIN not in replays:
        return None
    own, other = ({held.step: held for held in replays[role].of(Held)} for role in (Role.EXACT, Role.TWIN))
    fed = {0} | {entry.step for entry in replays[Role.TWIN].of(Fed)}
    steps = [step for step in own if step and step in other and fed >= set(range(step + 1))]
    if not steps or 0 not in own or 0 not in other:
        return None
    found = []
    for step in steps:
        runs = [dict(zip(h.names, h.sketches, strict=True)) for h in (own[0], own[step], other[0], other[step])]
        for name, buffer in zip(own[step].names, own[step].buffers, strict=True):
            if all(name in run for run in runs) and distance(runs[0][name], runs[2][name]) <= SAME_WEIGHTS:
                start, moved, meant = runs[0][name], runs[1][name] - runs[0][name], runs[3][name] - runs[2][name]
                size = max(length(moved), length(meant)) or 1.0
                rounding = STATE_ROUNDING * length(start) + (BUFFER_NOISE * (1 + length(start)) if buffer else 0)
                gap = Gap(length(moved - meant) / size, STATE + rounding / size, name)
                found.append(StateGap(name, step, buffer, gap, length(moved) / (length(meant) or size)))
    return found
