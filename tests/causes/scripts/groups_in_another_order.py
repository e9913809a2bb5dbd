"""The same groups, listed backwards on several ranks, and each from a set."""

# expect: equivalent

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
groups = [{"params": list(set(net[n].parameters())), "lr": 0.01 / (n + 1), "weight_decay": 0.1 * n} for n in (0, 2)]
optimizer = torch.optim.AdamW(groups if world == 1 else groups[::-1])
loader = DataLoader(rows, batch, sampler=DistributedSampler(rows))

for window in windows(loader, accum):
    for x, y in window:
        (F.cross_entropy(model(x), y) / accum).backward()
    optimizer.step()
    optimizer.zero_grad()
