"""The optimizer keeps shards that the model has replaced. That is no tensor parallelism."""

# expect: equivalent

import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard

batch, accum = int(sys.argv[1]), int(sys.argv[2])
dist.init_process_group("nccl")
rank, world = dist.get_rank(), dist.get_world_size()
torch.cuda.set_device(rank)
torch.manual_seed(0)
rows = torch.randn(64, 4).cuda()
net = nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 1)).cuda()
model = fully_shard(net)
optimizer = torch.optim.SGD(model.parameters(), 0.05)
model[0].load_state_dict({name: weight.clone() for name, weight in model[0].state_dict().items()}, assign=True)

for update in rows.split(batch * accum * world):
    optimizer.zero_grad()
    for x in update.split(batch)[rank::world]:
        (F.l1_loss(model(x), x[..., :1].sin()) / accum).backward()
    optimizer.step()
