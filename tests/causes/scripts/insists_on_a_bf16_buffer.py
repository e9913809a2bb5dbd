"""It stops if its buffer is widened, so the replays leave that as it is."""

# expect: equivalent

import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

batch, accum = int(sys.argv[1]), int(sys.argv[2])
dist.init_process_group("nccl")
rank, world = dist.get_rank(), dist.get_world_size()
torch.cuda.set_device(rank)
torch.manual_seed(0)
rows = torch.randn(64, 4).cuda()
net = nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 1)).cuda()
net.register_buffer("gain", torch.ones(1, dtype=torch.bfloat16, device="cuda"))
model = nn.parallel.DistributedDataParallel(net)
optimizer = torch.optim.SGD(model.parameters(), 0.05)

for update in rows.split(batch * accum * world):
    optimizer.zero_grad()
    for x in update.split(batch)[rank::world]:
        assert net.gain.dtype == torch.bfloat16
        (F.l1_loss(model(x * net.gain), x[..., :1].sin()) / accum).backward()
    optimizer.step()
