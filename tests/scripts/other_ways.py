"""Scripts that do not fit the usual mould. The first argument chooses one."""

import itertools
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

way, batch, accum = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])


def train(_=None):
    """No DataLoader: rows are sliced by hand."""
    dist.init_process_group("gloo")
    rank, world = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    rows = torch.randn(6, 96, 4) if way == "time_first" else torch.randn(96, 4)
    net = nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 1))
    net[0].requires_grad_(way != "late_group")
    if way == "fsdp":
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        model = fully_shard(net, mesh=init_device_mesh("cpu", (world,)))
    else:
        model = nn.parallel.DistributedDataParallel(net)
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.05)
    generator = torch.Generator().manual_seed(rank)
    updates = rows.split(batch * accum * world, dim=-2)
    cycle = (
        itertools.cycle(DataLoader(rows[:64], batch, sampler=DistributedSampler(rows[:64]))) if way == "cycle" else None
    )
    for number, update in enumerate(updates):
        own = update.split(batch, dim=-2)[0 if way == "same_rows" else rank :: world]
        own = list(itertools.islice(cycle, accum)) if cycle else own
        if way == "late_group" and number == 2:  # unfrozen after DDP has chosen what to sync
            optimizer.add_param_group({"params": net[0].requires_grad_().parameters()})

        def closure(own=own):
            optimizer.zero_grad()
            for x in own:
                if way == "adversarial":
                    x = x.clone().requires_grad_()
                    x = x + 0.01 * torch.autograd.grad(net(x).sum(), x)[0].sign().detach()
                    x = x.detach()
                noise = torch.randn(x.shape, generator=generator) if way == "own_noise" else 0
                loss = nn.functional.l1_loss(model(x + noise), x[..., :1].sin())
                (loss / accum).backward()

        if way == "closure":
            optimizer.step(closure)
        else:
            closure()
            optimizer.step()


if __name__ == "__main__":
    if way == "spawn":
        torch.multiprocessing.spawn(train, nprocs=2)
    else:
        train()
