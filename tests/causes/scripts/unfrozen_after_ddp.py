"""A layer is unfrozen after DDP has chosen what to sync."""

# expect: differs ranks_not_synced
# says: the all-reduce left out 0.weight

import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

batch, accum = int(sys.argv[1]), int(sys.argv[2])
dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
rows = torch.randn(96, 4)
net = nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 1))
net[0].requires_grad_(False)
model = DistributedDataParallel(net)
optimizer = torch.optim.SGD(net[2].parameters(), 0.05)

for step, update in enumerate(rows.split(batch * accum * world)):
    if step == 2:
        optimizer.add_param_group({"params": net[0].requires_grad_().parameters()})
    optimizer.zero_grad()
    for x in update.split(batch)[rank::world]:
        loss = F.l1_loss(model(x), x[..., :1].sin())
        (loss / accum).backward()
    optimizer.step()
