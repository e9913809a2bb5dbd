"""Muon has the matrices and AdamW the rest, and only AdamW's gradients are cleared."""

# expect: differs gradients_not_cleared
# says: for the Muon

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
data = labelled_points(64)
model = DistributedDataParallel(classifier())
adamw = torch.optim.AdamW([p for p in model.parameters() if p.dim() == 1], 0.01)
muon = torch.optim.Muon([p for p in model.parameters() if p.dim() == 2], 0.01)

for window in windows(DataLoader(data, batch, sampler=DistributedSampler(data)), accum):
    for x, y in window:
        (F.cross_entropy(model(x), y) / accum).backward()
    adamw.step()
    muon.step()
    adamw.zero_grad()
