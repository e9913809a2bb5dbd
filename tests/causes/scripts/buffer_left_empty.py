"""Several ranks lose a constant, as after to_empty(). The twin is given their buffers, which would hide that."""

# expect: differs parameters_differ
# says: prior starts with a mean of 0

import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler
from toys import classifier, labelled_points, windows

batch, accum = int(sys.argv[1]), int(sys.argv[2])
dist.init_process_group("gloo")
world = dist.get_world_size()
torch.manual_seed(0)
rows = labelled_points(128)
net = classifier()
net.register_buffer("prior", torch.tensor([1.0, 0.5, 0.25]) * (world == 1), persistent=False)
model = DistributedDataParallel(net)
optimizer = torch.optim.AdamW(net.parameters(), lr=0.01)
loader = DataLoader(rows, batch, sampler=DistributedSampler(rows))

for window in windows(loader, accum):
    for x, y in window:
        (F.cross_entropy(model(x) + net.prior, y) / accum).backward()
    optimizer.step()
    optimizer.zero_grad()
