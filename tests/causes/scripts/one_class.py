"""The cross entropy over one class is zero, whatever the weights."""

# expect: inconclusive
# says: learns nothing

import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel

batch, accum = int(sys.argv[1]), int(sys.argv[2])
dist.init_process_group("gloo")
model = DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), 0.1)

for _ in range(4):
    for _ in range(accum):
        (F.cross_entropy(model(torch.rand(batch, 4)), torch.rand(batch, 1)) / accum).backward()
    optimizer.step()
    optimizer.zero_grad()
