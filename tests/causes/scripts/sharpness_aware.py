"""SAM: a first gradient only finds where to take the second, and is rightly thrown away."""

# expect: equivalent

import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler
from toys import classifier, labelled_points, windows

batch, accum = int(sys.argv[1]), int(sys.argv[2])
dist.init_process_group("gloo")
torch.manual_seed(0)
rows = labelled_points(128)
net = classifier()
model = DistributedDataParallel(net)
optimizer = torch.optim.AdamW(net.parameters(), lr=0.01)
loader = DataLoader(rows, batch, sampler=DistributedSampler(rows))

for window in windows(loader, accum):
    for x, y in window:
        (F.cross_entropy(model(x), y) / accum).backward()
    norm = nn.utils.get_total_norm([parameter.grad for parameter in net.parameters()])
    shifts = [0.05 * parameter.grad / norm for parameter in net.parameters()]
    for parameter, shift in zip(net.parameters(), shifts, strict=True):
        parameter.data += shift
    optimizer.zero_grad()
    for x, y in window:
        (F.cross_entropy(model(x), y) / accum).backward()
    for parameter, shift in zip(net.parameters(), shifts, strict=True):
        parameter.data -= shift
    optimizer.step()
    optimizer.zero_grad()
