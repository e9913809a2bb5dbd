"""Each backward starts from the whole batch's contrastive loss, and passes through one micro-batch's features."""

# expect: equivalent

import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.nn import all_gather
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler
from toys import classifier, windows

batch, accum = int(sys.argv[1]), int(sys.argv[2])
dist.init_process_group("gloo")
torch.manual_seed(0)
pairs = torch.randn(64, 2, 5)
model = DistributedDataParallel(classifier())
optimizer = torch.optim.SGD(model.parameters(), 0.1)

for window in windows(DataLoader(pairs, batch, sampler=DistributedSampler(pairs)), accum):
    with torch.no_grad():
        cached = [model(x) for x in window]
    for i, x in enumerate(window):
        features = torch.cat(all_gather(torch.cat([*cached[:i], model(x), *cached[i + 1 :]])))
        F.cross_entropy(features[:, 0] @ features[:, 1].T, torch.arange(len(features))).backward()
    optimizer.step()
    optimizer.zero_grad()
