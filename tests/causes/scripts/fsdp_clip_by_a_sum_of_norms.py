"""A clip by hand adds up the shards' norms, and not their squares."""

# expect: differs gradient_scale
# says: A clip by hand needs

import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

batch, accum = int(sys.argv[1]), int(sys.argv[2])
dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
rows = torch.randn(96, 4)
net = nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 1))
model = fully_shard(net, mesh=init_device_mesh("cpu", (world,)))
optimizer = torch.optim.SGD(model.parameters(), 0.05)

for update in rows.split(batch * accum * world):
    optimizer.zero_grad()
    for x in update.split(batch)[rank::world]:
        loss = F.l1_loss(model(x), x[..., :1].sin())
        (loss / accum).backward()
    shards = [p.grad.to_local() for p in model.parameters()]
    dist.all_reduce(norm := nn.utils.get_total_norm(shards))
    for shard in shards:
        shard.mul_((0.01 / norm).clamp(max=1))
    optimizer.step()  # <- the fault
