"""With no DataLoader, the twin cannot be given a mask that an object holds, as FlexAttention's does."""

# expect: inconclusive
# says: Take them from a DataLoader

import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

batch, accum = int(sys.argv[1]), int(sys.argv[2])
dist.init_process_group("gloo")
torch.manual_seed(0)


class Mask:
    def __init__(self, x):
        self.kept = x > 0


class Net(nn.Linear):
    def __init__(self):
        super().__init__(6, 6)

    def forward(self, x, mask):
        return super().forward(x * mask.kept)


model = nn.parallel.DistributedDataParallel(Net())
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
draws = torch.Generator().manual_seed(dist.get_rank())

for _ in range(5):
    for _ in range(accum):
        x = torch.randn(batch, 6, generator=draws)
        (F.mse_loss(model(x, Mask(x)), x.sin()) / accum).backward()
    optimizer.step()
    optimizer.zero_grad()
