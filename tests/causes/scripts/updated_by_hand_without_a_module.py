"""A bare tensor, trained with Adam's rule written out."""

# expect: equivalent

import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.utils.data import DataLoader, DistributedSampler
from toys import labelled_points, windows

batch, accum = int(sys.argv[1]), int(sys.argv[2])
dist.init_process_group("gloo")
world = dist.get_world_size()
torch.manual_seed(0)
rows = labelled_points(128)
weight = (0.1 * torch.randn(5, 3)).requires_grad_()
mean, square = torch.zeros(5, 3), torch.zeros(5, 3)
loader = DataLoader(rows, batch, sampler=DistributedSampler(rows))

for window in windows(loader, accum):
    for x, y in window:
        (F.cross_entropy(x @ weight, y) / accum).backward()
    dist.all_reduce(weight.grad)
    gradient, weight.grad = weight.grad / world, None
    mean, square = mean.lerp(gradient, 0.1), square.lerp(gradient**2, 0.01)
    weight.data -= 0.01 * mean / (square.sqrt() + 1e-8)
