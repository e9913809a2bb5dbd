"""A running sum along the batch: the first example is right in every layout."""

# expect: differs batch_dependent
# says: first depend on the others at the output of 1 (Leak)

import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler
from toys import classifier, labelled_points, windows

batch, accum = int(sys.argv[1]), int(sys.argv[2])
dist.init_process_group("gloo")
torch.manual_seed(0)
rows = labelled_points(128)


class Leak(nn.Module):
    def forward(self, hidden):  # <- the fault
        return (hidden + 0.1 * hidden.cumsum(0)).tanh()


net = classifier()
net[1] = Leak()
model = DistributedDataParallel(net)
optimizer = torch.optim.AdamW(net.parameters(), lr=0.01)
loader = DataLoader(rows, batch, sampler=DistributedSampler(rows))

for window in windows(loader, accum):
    for x, y in window:
        (F.cross_entropy(model(x), y) / accum).backward()
    optimizer.step()
    optimizer.zero_grad()
