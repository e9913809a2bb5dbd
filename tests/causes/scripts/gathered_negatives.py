"""Every rank scores all ranks' pairs, gathered with their gradient."""

# keys: accum_steps=1
# expect: equivalent

import sys

import torch
import torch.distributed as dist
import torch.distributed.nn
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler
from toys import classifier, labelled_points


class Pairs(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.temperature = classifier(), nn.Parameter(torch.ones(()))

    def forward(self, x):
        return self.layers(torch.stack([x, x.roll(1, 1)], 1)), self.temperature.exp()


def gather(own):
    return torch.cat(torch.distributed.nn.all_gather(own))


batch, accum = int(sys.argv[1]), int(sys.argv[2])
dist.init_process_group("gloo")
torch.manual_seed(0)
rows = labelled_points(64)
net = Pairs()
model = DistributedDataParallel(net)
optimizer = torch.optim.AdamW(net.parameters(), lr=0.01)
sampler = DistributedSampler(rows)
loader = DataLoader(rows, batch, sampler=sampler)

for epoch in range(2):
    sampler.set_epoch(epoch)
    for i, (x, _) in enumerate(loader, 1):
        own, scale = model(x)
        left, right = gather(own).unbind(1)
        loss = F.cross_entropy(scale * left @ right.T, torch.arange(len(left)))
        (loss / accum).backward()
        if i % accum == 0:
            optimizer.step()
            optimizer.zero_grad()
