"""No optimizer and no DDP, and the all-reduce is never divided."""

# expect: differs update_differs
# says: 2.00 times the reference's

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
velocities = [torch.zeros_like(parameter) for parameter in net.parameters()]
loader = DataLoader(rows, batch, sampler=DistributedSampler(rows))

for window in windows(loader, accum):
    for x, y in window:
        (F.cross_entropy(net(x), y) / accum).backward()
    with torch.no_grad():
        for parameter, velocity in zip(net.parameters(), velocities, strict=True):
            dist.all_reduce(parameter.grad)
            parameter -= 0.1 * velocity.mul_(0.9).add_(parameter.grad)  # <- the fault
    net.zero_grad()
