"""The twin repeats its order, so it cannot vouch for the cell."""

# expect: inconclusive
# says: in every layout

import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler
from toys import classifier, labelled_points, windows

batch, accum = int(sys.argv[1]), int(sys.argv[2])
dist.init_process_group("gloo")
world = dist.get_world_size()
torch.manual_seed(0)
rows = labelled_points(128)
net = classifier()
model = DistributedDataParallel(net)
optimizer = torch.optim.AdamW(net.parameters(), lr=0.01)
loader = DataLoader(rows, batch, sampler=DistributedSampler(rows))

for epoch in range(2):
    if world > 1:
        loader.sampler.set_epoch(epoch)
    for window in windows(loader, accum):
        for x, y in window:
            (F.cross_entropy(model(x), y) / accum).backward()
        optimizer.step()
        optimizer.zero_grad()
