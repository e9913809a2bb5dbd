"""Underflow in a network whose ReLUs make its gradient very sensitive to any rounding."""

# keys: amp=fp16
# expect: differs precision_loss
# says: GradScaler
# says: zero

import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler
from toys import labelled_points

batch, accum, fp16 = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3] == "fp16"
dist.init_process_group("gloo")
torch.manual_seed(0)
rows = labelled_points(64)
blocks = [(nn.Linear(32, 32), nn.LayerNorm(32), nn.ReLU()) for _ in range(12)]
net = nn.Sequential(nn.Linear(5, 32), *sum(blocks, ()), nn.Linear(32, 3))
model = DistributedDataParallel(net)
optimizer = torch.optim.AdamW(net.parameters(), lr=0.01)
sampler = DistributedSampler(rows)
loader = DataLoader(rows, batch, sampler=sampler)

for epoch in range(2):
    sampler.set_epoch(epoch)
    for i, (x, y) in enumerate(loader, 1):
        with torch.autocast("cpu", torch.float16, enabled=fp16):
            loss = F.cross_entropy(model(x), y)
        (1e-7 * loss / accum).backward()  # <- the fault
        if i % accum == 0:
            optimizer.step()
            optimizer.zero_grad()
