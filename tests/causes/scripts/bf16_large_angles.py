"""Sines of large angles, whose product with the frequencies loses the phase in bf16."""

# keys: amp=bf16
# expect: differs precision_loss
# says: first lost at the output of 0 (Clock)

import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler
from toys import classifier, labelled_points


class Clock(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("frequencies", torch.rand(5, 5))

    def forward(self, x):  # <- the fault
        return (1000 * x @ self.frequencies).float().sin()


batch, accum, bf16 = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3] == "bf16"
dist.init_process_group("gloo")
torch.manual_seed(0)
rows = labelled_points(64)
net = nn.Sequential(Clock(), classifier())
model = DistributedDataParallel(net)
optimizer = torch.optim.AdamW(net.parameters(), lr=0.01)
sampler = DistributedSampler(rows)
loader = DataLoader(rows, batch, sampler=sampler)

for epoch in range(2):
    sampler.set_epoch(epoch)
    for i, (x, y) in enumerate(loader, 1):
        with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
            loss = F.cross_entropy(model(x), y)
        (loss / accum).backward()
        if i % accum == 0:
            optimizer.step()
            optimizer.zero_grad()
