"""Each rank steps with its own gradient. With plain SGD, the mean of the weights is then one process's."""

# expect: equivalent

import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.utils.data import DataLoader, DistributedSampler
from toys import classifier, labelled_points, windows

batch, accum = int(sys.argv[1]), int(sys.argv[2])
dist.init_process_group("gloo")
world = dist.get_world_size()
torch.manual_seed(0)
rows = labelled_points(128)
net = classifier()
optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
loader = DataLoader(rows, batch, sampler=DistributedSampler(rows))

for window in windows(loader, accum):
    for x, y in window:
        (F.cross_entropy(net(x), y) / accum).backward()
    optimizer.step()
    optimizer.zero_grad()
    for parameter in net.parameters():
        dist.all_reduce(parameter.data)
        parameter.data /= world
