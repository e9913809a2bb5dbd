"""A batch is an object that holds its tensors, as in a graph library."""

# expect: equivalent

import sys
from types import SimpleNamespace

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, default_collate
from toys import classifier, labelled_points


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = classifier()

    def forward(self, graph):
        return self.layers(graph.store["x"])


def collate(examples):
    x, y = default_collate(examples)
    return SimpleNamespace(store={"x": x, "y": y})


batch, accum = int(sys.argv[1]), int(sys.argv[2])
dist.init_process_group("gloo")
torch.manual_seed(0)
rows = labelled_points(64)
net = Net()
model = DistributedDataParallel(net)
optimizer = torch.optim.SGD(net.parameters(), 0.1)
sampler = DistributedSampler(rows)
loader = DataLoader(rows, batch, sampler=sampler, collate_fn=collate)

for epoch in range(2):
    sampler.set_epoch(epoch)
    optimizer.zero_grad()
    for i, graph in enumerate(loader, 1):
        loss = F.cross_entropy(model(graph), graph.store["y"])
        (loss / accum).backward()
        if i % accum == 0:
            optimizer.step()
            optimizer.zero_grad()
