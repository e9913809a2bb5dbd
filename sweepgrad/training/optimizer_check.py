"""Does the optimizer move FSDP's shards as it moves whole parameters? One that assigns to `.data` moves nothing."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor

from sweepgrad.ledger import Fact, Gap, Seen
from sweepgrad.recorder.sketch import sketch_of
from sweepgrad.runtime import randomness
from sweepgrad.runtime.shards import gathered
from sweepgrad.training.optimizing import build_optimizer
from sweepgrad.training.trials import Trials

STEPS = 2  # The second uses the optimizer's state.
LIMIT = 0.1  # of a parameter's move. Muon's bf16 products differ by a few percent when they are summed over ranks.


def check_optimizer(trials: Trials, reset: Callable[[], None]) -> Fact:
    """New optimizers step with one made-up gradient. Call it inside `Replica.whole`; `reset` restores the weights."""
    replica = trials.replica
    plain = list(map(replica.plain, trials.parameters))
    reset()
    before, state = _sketches(plain), randomness.state()
    meant = _stepped(trials, plain) - before
    draws = trials.group.sum([float(randomness.state() != state)])[0]
    reset()
    if draws:
        return Fact(Seen.STEP_OF_SHARDS, None)
    with replica.as_trained():
        got = _stepped(trials, trials.parameters) - before
    for parameter, whole in zip(trials.parameters, plain, strict=True):
        replica.weight(parameter).load(whole.detach())
    rounding = torch.tensor([torch.finfo(p.dtype).eps for p in plain]) * before.norm(dim=1)
    errors = (got - meant).norm(dim=1) / (meant.norm(dim=1) + rounding / LIMIT + 1e-30)
    worst = int(errors.nan_to_num(0.0).argmax())
    return Fact(Seen.STEP_OF_SHARDS, Gap(float(errors[worst]), LIMIT, trials.names[worst]))


def _stepped(trials: Trials, parameters: list[Tensor]) -> Tensor:
    objective = trials.replica.objective
    optimizer, _ = build_optimizer(objective.task, objective.model, trials.cell)
    generator = torch.Generator().manual_seed(0)
    for _ in range(STEPS):
        for p in parameters:
            gradient = torch.randn(p.shape, generator=generator).mul_(0.01).to(p.device, p.dtype)
            p.grad = distribute_tensor(gradient, p.device_mesh, p.placements) if isinstance(p, DTensor) else gradient
        optimizer.step()
        optimizer.zero_grad()
    return _sketches(parameters)


def _sketches(parameters: list[Tensor]) -> Tensor:
    return torch.stack([sketch_of(gathered(p.detach())).cpu() for p in parameters])
