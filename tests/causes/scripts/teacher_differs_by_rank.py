"""A frozen second model lies outside DDP, and each rank builds its own."""

# expect: differs state_differs
# says: frozen weights

import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler
from toys import classifier, labelled_points

batch, accum = int(sys.argv[1]), int(sys.argv[2])
dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
rows = labelled_points(64)
net = classifier()
model = DistributedDataParallel(net)
optimizer = torch.optim.AdamW(net.parameters(), lr=0.01)
torch.manual_seed(1 + rank)
teacher = nn.Linear(5, 3).requires_grad_(False)
sampler = DistributedSampler(rows)
loader = DataLoader(rows, batch, sampler=sampler)

for epoch in range(2):
    sampler.set_epoch(epoch)
    for i, (x, y) in enumerate(loader, 1):
        loss = F.cross_entropy(model(x), y) + F.mse_loss(model(x), teacher(x))
        (loss / accum).backward()
        if i % accum == 0:
            optimizer.step()
            optimizer.zero_grad()
