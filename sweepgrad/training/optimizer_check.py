"""Does the optimizer move FSDP's shards as it moves whole parameters? Not if it takes a shard's norm for the whole's.

It runs once training is over, since an optimizer's hooks may change anything.
"""

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor

from sweepgrad.diagnosis.tolerances import STEP_OF_SHARDS
from sweepgrad.ledger import Fact, Gap, Seen
from sweepgrad.measure.sketch import sketch_of
from sweepgrad.runtime.randomness import seed_all
from sweepgrad.runtime.shards import gathered
from sweepgrad.runtime.snapshot import Snapshot
from sweepgrad.training.optimizing import build_optimizer
from sweepgrad.training.trials import Trials

STEPS = 2  # The second uses the optimizer's state.


def check_optimizer(trials: Trials) -> Fact:
    """New optimizers step with one made-up gradient: on whole weights, on shards, and on whole ones again."""
    replica = trials.replica
    plain = list(map(replica.plain, trials.parameters))
    with replica.whole():
        snapshot, before = Snapshot(replica.objective.model), _sketches(plain)
        meant = _stepped(trials, plain, 0) - before
        snapshot.restore()
        with replica.as_trained():
            got = _stepped(trials, trials.parameters, 0) - before
        rounding = torch.tensor([torch.finfo(p.dtype).eps for p in plain]) * before.norm(dim=1)
        sizes = meant.norm(dim=1) + rounding / STEP_OF_SHARDS + 1e-30
        errors = ((got - meant).norm(dim=1) / sizes).nan_to_num(0.0)
        worst = int(errors.argmax())
        if trials.group.sum([float(errors[worst] > STEP_OF_SHARDS)])[0]:
            snapshot.restore()
            again = _stepped(trials, plain, 1) - before
            if (again - meant)[worst].norm() > 0.1 * (got - meant)[worst].norm():
                return Fact(Seen.STEP_OF_SHARDS, None)
    return Fact(Seen.STEP_OF_SHARDS, Gap(float(errors[worst]), STEP_OF_SHARDS, trials.names[worst]))


def _stepped(trials: Trials, parameters: list[Tensor], seed: int) -> Tensor:
    objective = trials.replica.objective
    seed_all("optimizer", seed)
    optimizer, _ = build_optimizer(objective.task, objective.model, trials.cell)
    generator = torch.Generator().manual_seed(0)
    for _ in range(STEPS):
        for p in parameters:
            rows = torch.logspace(-3, -1, len(p)).view(-1, *[1] * (p.dim() - 1))  # so that no shard is like the whole
            gradient = torch.randn(p.shape, generator=generator).mul_(rows).to(p.device, p.dtype)
            p.grad = distribute_tensor(gradient, p.device_mesh, p.placements) if isinstance(p, DTensor) else gradient
        optimizer.step()
        optimizer.zero_grad()
    return _sketches(parameters)


def _sketches(parameters: list[Tensor]) -> Tensor:
    return torch.stack([sketch_of(gathered(p.detach())).cpu() for p in parameters])
