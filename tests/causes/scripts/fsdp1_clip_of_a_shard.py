"""FSDP 1 on GPUs, with the clip that is meant for whole gradients."""

# expect: differs clip_of_a_shard

import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.utils.data import DataLoader, DistributedSampler
from toys import classifier, labelled_points, windows

batch, accum = int(sys.argv[1]), int(sys.argv[2])
dist.init_process_group("nccl")
torch.cuda.set_device(dist.get_rank())
torch.manual_seed(0)
data = labelled_points(64)
model = FullyShardedDataParallel(classifier().cuda())
optimizer = torch.optim.AdamW(model.parameters(), 0.01)

for window in windows(DataLoader(data, batch, sampler=DistributedSampler(data)), accum):
    for x, y in window:
        (F.cross_entropy(model(x.cuda()), y.cuda()) / accum).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)  # <- the fault
    optimizer.step()
    optimizer.zero_grad()
