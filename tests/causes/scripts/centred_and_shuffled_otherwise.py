"""A layer centres on the batch, and one process does not shuffle, so the two never meet by chance."""

# expect: differs batch_dependent
# says: the output of 1 (Centre)

import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler
from toys import classifier, labelled_points


class Centre(nn.Module):
    def forward(self, x):  # <- the fault
        return x - x.mean(0)


batch, accum = int(sys.argv[1]), int(sys.argv[2])
dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
rows = labelled_points(64)
net = nn.Sequential(nn.Linear(5, 5), Centre(), classifier())
model = DistributedDataParallel(net)
optimizer = torch.optim.AdamW(net.parameters(), lr=0.01)
sampler = DistributedSampler(rows, shuffle=world > 1)
loader = DataLoader(rows, batch, sampler=sampler)

for epoch in range(2):
    sampler.set_epoch(epoch)
    for i, (x, y) in enumerate(loader, 1):
        loss = F.cross_entropy(model(x), y)
        (loss / accum).backward()
        if i % accum == 0:
            optimizer.step()
            optimizer.zero_grad()
