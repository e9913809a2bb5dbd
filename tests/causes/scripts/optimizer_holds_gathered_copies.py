"""After a forward, the outer module still holds FSDP's gathered weights. The optimizer is given those."""

# expect: differs parameters_differ
# says: 2.weight and 2.bias are trained in one process, and here held by no optimizer

import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler
from toys import classifier, labelled_points, windows

batch, accum = int(sys.argv[1]), int(sys.argv[2])
dist.init_process_group("gloo")
world = dist.get_world_size()
torch.manual_seed(0)
rows = labelled_points(128)
net = classifier()
if world > 1:
    fully_shard(net[0])
    fully_shard(net)
with torch.no_grad():
    net(torch.zeros(1, 5))
optimizer = torch.optim.AdamW(net.parameters(), lr=0.01)
loader = DataLoader(rows, batch, sampler=DistributedSampler(rows))

for window in windows(loader, accum):
    for x, y in window:
        (F.cross_entropy(net(x), y) / accum).backward()
    optimizer.step()
    optimizer.zero_grad()
