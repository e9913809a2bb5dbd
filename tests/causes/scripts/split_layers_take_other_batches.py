"""The ranks split each layer between them, and yet each draws a batch of its own."""

# expect: differs batch_not_shared
# says: the same batch

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

batch, accum = int(sys.argv[1]), int(sys.argv[2])
dist.init_process_group("gloo")
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 4))
mesh = dist.device_mesh.init_device_mesh("cpu", (dist.get_world_size(),))
parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
draws = torch.Generator().manual_seed(dist.get_rank())

for _ in range(4):
    for _ in range(accum):
        x = torch.randn(batch, 4, generator=draws)
        (nn.functional.mse_loss(model(x), x) / accum).backward()
    optimizer.step()
    optimizer.zero_grad()
