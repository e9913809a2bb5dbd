"""The module's forward runs the backward too, as a training_step may."""

# expect: equivalent

import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler
from toys import classifier, labelled_points


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = classifier()

    def forward(self, x, y):
        (F.cross_entropy(self.layers(x), y) / accum).backward()


batch, accum = int(sys.argv[1]), int(sys.argv[2])
dist.init_process_group("gloo")
torch.manual_seed(0)
rows = labelled_points(64)
net = Net()
optimizer = torch.optim.SGD(net.parameters(), 0.1)
sampler = DistributedSampler(rows)
loader = DataLoader(rows, batch, sampler=sampler)

for epoch in range(2):
    sampler.set_epoch(epoch)
    optimizer.zero_grad()
    for i, (x, y) in enumerate(loader, 1):
        net(x, y)
        if i % accum == 0:
            for p in net.parameters():
                dist.all_reduce(p.grad.div_(dist.get_world_size()))
            optimizer.step()
            optimizer.zero_grad()
