"""The averaged copy is a dict whose tensors are replaced, once for each micro-batch."""

# expect: differs state_differs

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
optimizer = torch.optim.AdamW(net.parameters(), lr=0.01)
average = {name: parameter.data.clone() for name, parameter in net.named_parameters()}
loader = DataLoader(rows, batch, sampler=DistributedSampler(rows))

for window in windows(loader, accum):
    for x, y in window:
        for name, parameter in net.named_parameters():
            average[name] = 0.9 * average[name] + 0.1 * parameter.data
        (F.cross_entropy(model(x), y) / accum).backward()
    optimizer.step()
    optimizer.zero_grad()
