"""Plain SGD with the sum of the micro-batches' gradients, at a rate that is divided by their number."""

# expect: equivalent
# says: the learning rate makes up for that

import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler
from toys import classifier, labelled_points, windows

batch, accum = int(sys.argv[1]), int(sys.argv[2])
dist.init_process_group("gloo")
torch.manual_seed(0)
rows = labelled_points(128)
net = classifier()
model = DistributedDataParallel(net)
optimizer = torch.optim.SGD(net.parameters(), lr=0.1 / accum, momentum=0.9)
loader = DataLoader(rows, batch, sampler=DistributedSampler(rows))

for window in windows(loader, accum):
    for x, y in window:
        F.cross_entropy(model(x), y).backward()
    optimizer.step()
    optimizer.zero_grad()
