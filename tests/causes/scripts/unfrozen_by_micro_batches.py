"""A layer begins to learn after 12 micro-batches, which is twice as early as in one process."""

# keys: world_size=1 steps=8
# expect: differs parameters_differ
# says: in update 7, 0.weight and 0.bias got a gradient only here

import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.utils.data import DataLoader, DistributedSampler
from toys import classifier, labelled_points, windows

batch, accum = int(sys.argv[1]), int(sys.argv[2])
dist.init_process_group("gloo")
torch.manual_seed(0)
rows = labelled_points(128)
net = classifier()
optimizer = torch.optim.AdamW(net.parameters(), lr=0.01)
loader = DataLoader(rows, batch, sampler=DistributedSampler(rows))

for step, window in enumerate(windows(loader, accum), 1):
    net[0].requires_grad_(step * accum > 12)
    for x, y in window:
        (F.cross_entropy(net(x), y) / accum).backward()
    optimizer.step()
    optimizer.zero_grad()
