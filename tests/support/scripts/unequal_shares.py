"""Long epochs, in which the last rank has a few more batches. Its first argument names what it does about that."""

import itertools
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, TensorDataset

way, batch, rows = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
extra = 0 if way in ("skips", "barrier") else 12
data = TensorDataset(torch.randn(rows + extra, 4), torch.randint(3, (rows + extra,)))
plan = [*range(rank, rows, world), *(range(rows, rows + extra) if rank == world - 1 else ())]
loader = DataLoader(data, batch, sampler=plan)
model = DistributedDataParallel(nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3)))
optimizer = torch.optim.SGD(model.parameters(), 0.1)


def train(x, y):
    F.cross_entropy(model(x), y).backward()
    optimizer.step()
    optimizer.zero_grad()


if way == "nothing":
    for _ in range(2):
        for x, y in loader:
            train(x, y)
if way == "barrier":
    for x, y in loader:
        train(x, y)
    if rank == 0:
        dist.barrier()
    train(x, y)
if way == "skips":
    for i, (x, y) in enumerate(loader):
        if rank == 1 and i == 2:
            continue
        train(x, y)
if way == "agrees_on_the_least":
    least = torch.tensor(len(loader))
    dist.all_reduce(least, dist.ReduceOp.MIN)
    for _ in range(2):
        for i, (x, y) in enumerate(loader):
            if i == least:
                break
            train(x, y)
        dist.barrier()
if way == "counts_for_itself":
    for _ in range(2):
        for x, y in itertools.islice(loader, rows // world // batch):
            train(x, y)
        dist.barrier()
if way == "cycles":
    batches = itertools.chain.from_iterable(itertools.repeat(loader))
    for _ in range(300):
        train(*next(batches))
if way == "joins":
    with model.join():
        for x, y in loader:
            train(x, y)
if way == "breaks_too_late":
    for i, (x, y) in enumerate(loader):
        if i == 10**8:
            break
        train(x, y)
    dist.barrier()
if way == "stops_in_time":
    step, most = 0, 50
    for x, y in loader:
        train(x, y)
        step += 1  # noqa: SIM113  The script counts for itself.
        if step >= most:
            break
    dist.barrier()
if way == "idles_at_the_end":
    step, shared = 0, rows // world // batch
    for x, y in loader:
        if step < shared:
            train(x, y)
        step += 1  # noqa: SIM113
    dist.barrier()
