"""No DataLoader: the epoch's batches lie in a list, and each update counts its own beforehand."""

# expect: equivalent

import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel
from toys import classifier, windows

batch, accum = int(sys.argv[1]), int(sys.argv[2])
dist.init_process_group("gloo")
world = dist.get_world_size()
torch.manual_seed(0)
inputs = torch.randn(64, 5)
labels = torch.where(inputs[:, 4] > 0.5, -100, inputs[:, :3].argmax(1))
net = classifier()
model = DistributedDataParallel(net)
optimizer = torch.optim.AdamW(net.parameters(), lr=0.01)
loader = [(inputs[rows], labels[rows]) for rows in torch.arange(64)[dist.get_rank() :: world].split(batch)]

for window in windows(loader, accum):
    total = sum((y >= 0).sum() for _, y in window)
    dist.all_reduce(total)
    for x, y in window:
        (F.cross_entropy(model(x), y, reduction="sum") * world / total).backward()
    optimizer.step()
    optimizer.zero_grad()
