"""The optimizer sums over ranks, and the loss was divided by their number."""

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


class Reducing(torch.optim.Optimizer):
    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            total = parameter.grad.clone()
            dist.all_reduce(total)
            parameter -= self.param_groups[0]["lr"] * total


optimizer = Reducing(net.parameters(), {"lr": 0.1})
loader = DataLoader(rows, batch, sampler=DistributedSampler(rows))

for window in windows(loader, accum):
    for x, y in window:
        (F.cross_entropy(net(x), y) / accum / world).backward()
    optimizer.step()
    optimizer.zero_grad()
