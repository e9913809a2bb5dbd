"""An index means another example on each rank, but no two ranks hold the same one."""

# keys: steps=5
# expect: equivalent
# has: unjudged=[]

import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset, random_split
from toys import classifier, windows

batch, accum = int(sys.argv[1]), int(sys.argv[2])
dist.init_process_group("gloo")
points = torch.randn(8000, 5)
data, _ = random_split(TensorDataset(points, points[:, :3].argmax(1)), [0.8, 0.2])
model = DistributedDataParallel(classifier())
optimizer = torch.optim.SGD(model.parameters(), 0.1)

for window in windows(DataLoader(data, batch, sampler=DistributedSampler(data)), accum):
    for x, y in window:
        (F.cross_entropy(model(x), y) / accum).backward()
    optimizer.step()
    optimizer.zero_grad()
