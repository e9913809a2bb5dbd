"""Compare what a script holds beside its optimizer's parameters with what its fed twin holds."""

from collections.abc import Mapping

import numpy as np

from sweepgrad.diagnosis.evidence.chain import fed_until
from sweepgrad.diagnosis.evidence.compare import Compared, Tensors, compare
from sweepgrad.diagnosis.evidence.sketches import distance
from sweepgrad.diagnosis.tolerances import BUFFER_NOISE, ROUNDING_OF_A_WEIGHT, SAME_WEIGHTS, STATE
from sweepgrad.ledger import Held, Ledger, Role


def of_replays(replays: Mapping[str, Ledger]) -> list[Compared] | None:
    """How far each tensor has moved by each update. None if the twin did not follow the cell from its first."""
    if Role.EXACT not in replays or Role.TWIN not in replays:
        return None
    own, other = ({held.step: held for held in replays[role].of(Held)} for role in (Role.EXACT, Role.TWIN))
    steps = [step for step in range(1, fed_until(replays[Role.TWIN]) + 1) if step in own and step in other]
    if not steps or 0 not in own or 0 not in other:
        return None
    return [found for step in steps if (found := _moved(own[0], own[step], other[0], other[step]))]


def _moved(own_start: Held, own: Held, other_start: Held, other: Held) -> Compared | None:
    """Of the tensors that began alike."""
    runs = [dict(zip(held.names, held.sketches, strict=True)) for held in (own_start, own, other_start, other)]
    names = [name for name in own.names if all(name in run for run in runs)]
    names = [name for name in names if distance(runs[0][name], runs[2][name]) <= SAME_WEIGHTS]
    if not names:
        return None
    start, now, meant_start, meant = (np.concatenate([run[name] for name in names]) for run in runs)
    width = len(start) // len(names)
    tensors, is_a_buffer = Tensors(names, [width] * len(names), width), dict(zip(own.names, own.buffers, strict=True))
    sizes, buffers = tensors.lengths(start), np.array([is_a_buffer[name] for name in names])
    noise = ROUNDING_OF_A_WEIGHT * sizes + buffers * BUFFER_NOISE * (1 + sizes)
    return compare(own.step, now - start, meant - meant_start, tensors, STATE, noise, tensors.lengths(now - start))
