"""Only rank 0 copies the fp32 weights back into its model."""

# expect: differs ranks_not_synced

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
model = DistributedDataParallel(classifier().bfloat16())
masters = [p.detach().float().clone() for p in model.parameters()]
optimizer = torch.optim.AdamW(masters, 0.01)

for window in windows(DataLoader(data, batch, sampler=DistributedSampler(data)), accum):
    for x, y in window:
        (F.cross_entropy(model(x.bfloat16()).float(), y) / accum).backward()
    for master, parameter in zip(masters, model.parameters(), strict=True):
        master.grad = parameter.grad.float()
    optimizer.step()
    model.zero_grad()
    for master, parameter in zip(masters, model.parameters(), strict=True):
        if dist.get_rank() == 0:
            parameter.data.copy_(master)
