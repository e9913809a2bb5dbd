"""Written for GPUs and a shared disk. It scales the loss only on a GPU, and clips before it unscales."""

# keys: amp=fp16
# expect: differs clip_before_unscale
# says: CPUs stood in

import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler
from toys import classifier, labelled_points, windows

batch, accum, fp16 = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3] == "fp16"
rank, world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
dist.init_process_group("nccl", "file:///nowhere/meeting", rank=rank, world_size=world)
data = labelled_points(64)
model = DistributedDataParallel(classifier().to(rank), device_ids=[rank])
optimizer = torch.optim.AdamW(model.parameters(), 0.01, fused=True)
scaler = torch.amp.GradScaler(init_scale=2.0**10, enabled=fp16 and next(model.parameters()).is_cuda)

for window in windows(DataLoader(data, batch, sampler=DistributedSampler(data), pin_memory=True), accum):
    for x, y in window:
        with torch.autocast("cuda", enabled=fp16):
            loss = F.cross_entropy(model(x.to(rank)), y.to(rank))
        scaler.scale(loss / accum).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)  # <- the fault
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
