"""What a task's optimizer makes of made-up weights and gradients. The judge holds that against the reference's.

It runs once training is over and the weights are saved, since it overwrites them.
"""

import itertools

import numpy as np
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor

from sweepgrad.ledger import Fact, Seen, Sketch, Steps
from sweepgrad.measure.settings import settings_of
from sweepgrad.measure.sketch import sketch_of
from sweepgrad.runtime import randomness
from sweepgrad.runtime.shards import gathered
from sweepgrad.training.optimizing import Schedule, build_optimizer
from sweepgrad.training.trials import Trials

STEPS = 3  # The later ones use the optimizer's state.
MOST_UPDATES = 1000  # whose settings are noted
DRAWN = 65_521  # numbers, which a larger tensor repeats. A prime, so that its rows differ.


def check_optimizer(trials: Trials, updates: int) -> Steps | Fact:
    try:
        return _steps(trials, updates)
    except Exception as error:  # It may need more than a gradient, such as the activations behind it.
        return Fact(Seen.STEPS_FAILED, f"{type(error).__name__}: {error}"[:200])


def _steps(trials: Trials, updates: int) -> Steps:
    objective, parameters = trials.replica.objective, trials.parameters
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for parameter in parameters:
            parameter.copy_(_made_up(parameter, generator))
    randomness.seed_all("optimizer", 0)
    optimizer, _ = build_optimizer(objective.task, objective.model, trials.cell)
    state, weights = randomness.state(), [_sketch(parameters)]
    for _ in range(STEPS):
        for parameter in parameters:
            parameter.grad = _made_up(parameter, generator)
        optimizer.step()
        optimizer.zero_grad()
        weights.append(_sketch(parameters))
    return Steps(
        trials.names,
        [parameter.numel() for parameter in parameters],
        weights[0],
        [after - before for before, after in itertools.pairwise(weights)],
        max(torch.finfo(parameter.dtype).eps for parameter in parameters),
        draws=randomness.state() != state,
        sharded=any(isinstance(parameter, DTensor) for parameter in parameters),
        settings=_settings(trials, updates),
    )


def _made_up(like: Tensor, generator: torch.Generator) -> Tensor:
    drawn = torch.randn(min(like.numel(), DRAWN), generator=generator)
    values = drawn.repeat(-(-like.numel() // DRAWN))[: like.numel()].view(like.shape)
    if like.dim():  # Its rows grow, so that no shard is like the whole.
        values *= torch.logspace(-3, -1, len(like)).view(-1, *[1] * (like.dim() - 1))
    values = values.to(like.device, like.dtype)
    return distribute_tensor(values, like.device_mesh, like.placements) if isinstance(like, DTensor) else values


def _sketch(parameters: list[Tensor]) -> Sketch:
    return np.concatenate([sketch_of(gathered(parameter.detach())) for parameter in parameters])


def _settings(trials: Trials, updates: int) -> list[list[dict[str, float]]]:
    """For each update, or only for the first if no scheduler could change them."""
    objective = trials.replica.objective
    optimizer, _ = build_optimizer(objective.task, objective.model, trials.cell)
    schedule = Schedule(objective.task, optimizer, trials.cell, updates)
    found = [settings_of(optimizer)]
    while schedule.scheduler and len(found) < min(updates, MOST_UPDATES):
        schedule.skip(1)
        found.append(settings_of(optimizer))
    return found
