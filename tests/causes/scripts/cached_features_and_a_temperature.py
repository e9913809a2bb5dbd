"""With cached features, a learned temperature gets the whole gradient from every backward."""

# expect: differs gradient_scale
# says: the gradient of scale is 2.00 times

import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.nn import all_gather
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler
from toys import classifier, windows


class Towers(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.scale = classifier(), torch.nn.Parameter(torch.ones(()))

    def forward(self, x):
        return self.layers(x), self.scale.exp()


batch, accum = int(sys.argv[1]), int(sys.argv[2])
dist.init_process_group("gloo")
torch.manual_seed(0)
pairs = torch.randn(64, 2, 5)
model = DistributedDataParallel(Towers())
optimizer = torch.optim.SGD(model.parameters(), 0.1)

for window in windows(DataLoader(pairs, batch, sampler=DistributedSampler(pairs)), accum):
    with torch.no_grad():
        cached = [model(x)[0] for x in window]
    for i, x in enumerate(window):
        own, scale = model(x)
        features = torch.cat(all_gather(torch.cat([*cached[:i], own, *cached[i + 1 :]])))
        F.cross_entropy(scale * features[:, 0] @ features[:, 1].T, torch.arange(len(features))).backward()
    optimizer.step()
    optimizer.zero_grad()
