"""A collator joins a stream's examples into one row, as sequence packing does."""

# expect: equivalent

import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, IterableDataset, default_collate
from toys import classifier, labelled_points


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = classifier()

    def forward(self, x):
        return self.layers(x[0])


class Stream(IterableDataset):
    def __iter__(self):
        return iter(rows[dist.get_rank() :: dist.get_world_size()])


def collate(examples):
    x, y = default_collate(examples)
    return x[None], y


batch, accum = int(sys.argv[1]), int(sys.argv[2])
dist.init_process_group("gloo")
torch.manual_seed(0)
rows = labelled_points(64)
net = Net()
model = DistributedDataParallel(net)
optimizer = torch.optim.SGD(net.parameters(), 0.1)
loader = DataLoader(Stream(), batch, collate_fn=collate)

for _ in range(2):
    optimizer.zero_grad()
    for i, (x, y) in enumerate(loader, 1):
        loss = F.cross_entropy(model(x), y)
        (loss / accum).backward()
        if i % accum == 0:
            optimizer.step()
            optimizer.zero_grad()
