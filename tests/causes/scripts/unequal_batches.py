"""The last rank has four more batches, and would be left alone with them after 1,000 updates."""

# keys: steps=4
# expect: differs collective_mismatch
# says: same number of batches

import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader
from toys import classifier, labelled_points

batch, accum = int(sys.argv[1]), int(sys.argv[2])
dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
rows = labelled_points(16_016)
own = [*range(rank, 16_000, world), *(range(16_000, 16_016) if rank == world - 1 else ())]
net = classifier()
model = DistributedDataParallel(net)
optimizer = torch.optim.SGD(net.parameters(), 0.1)

for i, (x, y) in enumerate(DataLoader(rows, batch, sampler=own), 1):
    (F.cross_entropy(model(x), y) / accum).backward()  # <- the fault
    if i % accum == 0:
        optimizer.step()
        optimizer.zero_grad()
