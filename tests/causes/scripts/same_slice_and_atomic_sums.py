"""Every rank takes rank 0's slices, and each rounds its gradient its own way, as a GPU's atomic sums do."""

# expect: differs duplicated_samples
# says: every rank had the same inputs

import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

batch, accum = int(sys.argv[1]), int(sys.argv[2])
dist.init_process_group("gloo")
world = dist.get_world_size()
torch.manual_seed(0)
rows = torch.randn(96, 4)
net = nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 1))
model = DistributedDataParallel(net)
optimizer = torch.optim.SGD(model.parameters(), 0.05)

for update in rows.split(batch * accum * world):
    optimizer.zero_grad()
    for x in update.split(batch)[::world]:
        output = model(x)
        output.register_hook(lambda gradient: gradient * (1 + 2e-7 * dist.get_rank()))
        loss = F.l1_loss(output, x[..., :1].sin())
        (loss / accum).backward()
    optimizer.step()
