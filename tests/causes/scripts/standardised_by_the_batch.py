"""The inputs are standardised by their own batch before the model sees them."""

# expect: differs batch_dependent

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
optimizer = torch.optim.SGD(net.parameters(), 0.1)
sampler = DistributedSampler(rows)
loader = DataLoader(rows, batch, sampler=sampler)

for epoch in range(2):
    sampler.set_epoch(epoch)
    optimizer.zero_grad()
    for i, (x, y) in enumerate(loader, 1):
        loss = F.cross_entropy(model((x - x.mean(0)) / x.std(0)), y)
        (loss / accum).backward()
        if i % accum == 0:
            optimizer.step()
            optimizer.zero_grad()
