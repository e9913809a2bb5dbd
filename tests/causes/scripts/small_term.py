"""A second term that matters to one small layer alone."""

# expect: equivalent

import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler
from toys import classifier, labelled_points


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.gate = classifier(), nn.Linear(5, 3)

    def forward(self, x):
        gate = self.gate(x).sigmoid()
        return self.layers(x) + 1e-4 * gate, gate.square().mean()


batch, accum = int(sys.argv[1]), int(sys.argv[2])
dist.init_process_group("gloo")
torch.manual_seed(0)
rows = labelled_points(64)
net = Gated()
model = DistributedDataParallel(net)
optimizer = torch.optim.AdamW(net.parameters(), lr=0.01)
sampler = DistributedSampler(rows)
loader = DataLoader(rows, batch, sampler=sampler)

for epoch in range(2):
    sampler.set_epoch(epoch)
    for i, (x, y) in enumerate(loader, 1):
        logits, balance = model(x)
        ((F.cross_entropy(logits, y) + 1e-5 * balance) / accum).backward()
        if i % accum == 0:
            optimizer.step()
            optimizer.zero_grad()
