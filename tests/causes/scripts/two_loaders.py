"""Labelled and unlabelled examples come from two loaders, and go through the model as one batch."""

# expect: equivalent

import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler
from toys import classifier, labelled_points

batch, accum = int(sys.argv[1]), int(sys.argv[2])
dist.init_process_group("gloo")
torch.manual_seed(0)
rows = labelled_points(64)
net = classifier()
model = DistributedDataParallel(net)
optimizer = torch.optim.AdamW(net.parameters(), lr=0.01)
sampler = DistributedSampler(rows)
loader = DataLoader(rows, batch, sampler=sampler)
more = DataLoader(torch.randn(64, 5)[dist.get_rank() :: dist.get_world_size()], batch, shuffle=True)

for epoch in range(2):
    sampler.set_epoch(epoch)
    for i, ((x, y), unlabelled) in enumerate(zip(loader, more, strict=False), 1):
        logits, guesses = model(torch.cat([x, unlabelled])).chunk(2)
        loss = F.cross_entropy(logits, y) + guesses.square().mean()
        (loss / accum).backward()
        if i % accum == 0:
            optimizer.step()
            optimizer.zero_grad()
