"""itertools.cycle repeats a shuffling loader's first epoch."""

# expect: differs same_order_each_epoch

import itertools
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

batch, accum = int(sys.argv[1]), int(sys.argv[2])
dist.init_process_group("gloo")
torch.manual_seed(0)
rows = torch.randn(64, 4)
net = nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 1))
model = DistributedDataParallel(net)
optimizer = torch.optim.SGD(model.parameters(), 0.05)
batches = itertools.cycle(DataLoader(rows, batch, sampler=DistributedSampler(rows)))

for _ in range(6):
    optimizer.zero_grad()
    for x in itertools.islice(batches, accum):
        loss = F.l1_loss(model(x), x[..., :1].sin())
        (loss / accum).backward()
    optimizer.step()
