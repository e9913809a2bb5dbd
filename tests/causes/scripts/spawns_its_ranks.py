"""The script starts a rank for each GPU by itself."""

# expect: equivalent
# says: CPUs stood in

import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel


def train(rank, world):
    batch, accum = int(sys.argv[1]), int(sys.argv[2])
    dist.init_process_group("nccl", rank=rank, world_size=world)
    torch.manual_seed(0)
    rows = torch.randn(96, 4).cuda(rank)
    net = nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 1))
    model = DistributedDataParallel(net.to(rank), device_ids=[rank])
    optimizer = torch.optim.SGD(model.parameters(), 0.05)

    for update in rows.split(batch * accum * world):
        optimizer.zero_grad()
        for x in update.split(batch)[rank::world]:
            loss = F.l1_loss(model(x), x[..., :1].sin())
            (loss / accum).backward()
        optimizer.step()


if __name__ == "__main__":
    gpus = torch.cuda.device_count()
    torch.multiprocessing.spawn(train, (gpus,), nprocs=gpus)
