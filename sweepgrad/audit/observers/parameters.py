"""List the parameters that a script trains, with the spread of their first values, and those that it does not."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from sweepgrad.ledger import Model
from sweepgrad.measure.track import Track
from sweepgrad.measure.weights import Weight
from sweepgrad.runtime.modes import past_the_modes

BLOCK = 2**18  # elements that are read at once


@past_the_modes
def moments(values: Tensor) -> list[float]:
    """They add up over the ranks' shards."""
    if values.layout != torch.strided or values.is_complex():
        return [0.0, 0.0, 0.0]
    sums = torch.zeros(2, dtype=torch.float64, device=values.device)
    for block in values.reshape(-1).split(BLOCK):
        wide = block.double()
        sums += torch.stack([wide.sum(), wide.square().sum()])
    return [float(values.numel()), *sums.tolist()]


def name_of(weight: Weight, place: int, names: dict[int, str]) -> str:
    return weight.name(names) or f"parameter {place} of shape {list(weight.shape)}"


def describe(first: dict[Weight, list[float]], tracks: Sequence[Track], named: Iterable[tuple[str, Tensor]]) -> Model:
    """`first`: the moments of those that were trained from the start."""
    names: dict[int, str] = {}
    tied: dict[str, str] = {}
    trainable: dict[str, bool] = {}
    for name, parameter in named:
        if names.setdefault(id(parameter), name) == name:
            trainable[name] = parameter.requires_grad
        else:
            tied[name] = names[id(parameter)]
    held = {weight.name(names) for track in tracks for weight in track.weights}
    in_a_flat_one = {name for name in trainable if name.endswith("_flat_param")}  # FSDP 1's stands for several.
    return Model(
        [name_of(weight, place, names) for place, weight in enumerate(first)],
        [list(weight.shape) for weight in first],
        list(first.values()),
        [any(weight in track.ever_reached for track in tracks) for weight in first],
        tied,
        frozen=[name for name, wanted in trainable.items() if not wanted],
        not_stepped=[name for name, wanted in trainable.items() if wanted and name not in held | in_a_flat_one],
    )
