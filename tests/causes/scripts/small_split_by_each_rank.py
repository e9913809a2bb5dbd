"""Each rank makes its own random split of so few examples that repeats show within the run."""

# expect: differs duplicated_samples
# says: Split or shuffle the data set with one seed

import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset, random_split
from toys import classifier, windows

batch, accum = int(sys.argv[1]), int(sys.argv[2])
dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())
points = torch.randn(120, 5, generator=torch.Generator().manual_seed(0))
data, _ = random_split(TensorDataset(points, points[:, :3].argmax(1)), [0.8, 0.2])
model = DistributedDataParallel(classifier())
optimizer = torch.optim.SGD(model.parameters(), 0.1)

for window in windows(DataLoader(data, batch, sampler=DistributedSampler(data)), accum):
    for x, y in window:
        (F.cross_entropy(model(x), y) / accum).backward()
    optimizer.step()
    optimizer.zero_grad()
