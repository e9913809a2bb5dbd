"""A tiny loss, whose gradients the scaler keeps in range."""

# keys: amp=fp16
# expect: equivalent

import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler
from toys import classifier, labelled_points

batch, accum, fp16 = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3] == "fp16"
dist.init_process_group("gloo")
torch.manual_seed(0)
rows = labelled_points(64)
net = classifier()
model = DistributedDataParallel(net)
optimizer = torch.optim.AdamW(net.parameters(), lr=0.01)
scaler = torch.amp.GradScaler("cpu", enabled=fp16)
sampler = DistributedSampler(rows)
loader = DataLoader(rows, batch, sampler=sampler)

for epoch in range(2):
    sampler.set_epoch(epoch)
    for i, (x, y) in enumerate(loader, 1):
        with torch.autocast("cpu", torch.float16, enabled=fp16):
            loss = F.cross_entropy(model(x), y)
        scaler.scale(1e-6 * loss / accum).backward()
        if i % accum == 0:
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
