"""The wrong norm is far below max_norm so far, and the script would go on."""

# keys: steps=4
# expect: differs update_differs
# says: the clip was given a norm of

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
net = classifier()
model = DistributedDataParallel(net)
optimizer = torch.optim.AdamW(net.parameters(), lr=0.01)
loader = DataLoader(rows, batch, sampler=DistributedSampler(rows))

for window in windows(loader, accum):
    for x, y in window:
        (F.cross_entropy(model(x), y) / accum).backward()
    squares = sum(parameter.grad.square().sum() for parameter in net.parameters())
    dist.all_reduce(squares)
    nn.utils.clip_grads_with_norm_(net.parameters(), 10.0, squares.sqrt())  # <- the fault
    optimizer.step()
    optimizer.zero_grad()
