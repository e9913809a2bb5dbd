"""FlexAttention, with a learned bias that its score_mod captures."""

# expect: equivalent

import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.attention.flex_attention import flex_attention

batch, accum = int(sys.argv[1]), int(sys.argv[2])
dist.init_process_group("nccl")
rank, world = dist.get_rank(), dist.get_world_size()
torch.cuda.set_device(rank)
torch.manual_seed(0)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.bias = nn.Linear(16, 48), nn.Parameter(torch.randn(4, 4))

    def forward(self, x):
        bias = self.bias
        return attend(*self.qkv(x)[:, None].chunk(3, -1), lambda score, b, h, i, j: score + bias[i, j])[:, 0]


attend, rows, net = torch.compile(flex_attention), torch.randn(48, 4, 16).cuda(), Attention().cuda()
model = nn.parallel.DistributedDataParallel(net)
optimizer = torch.optim.SGD(model.parameters(), 0.05)

for update in rows.split(batch * accum * world):
    optimizer.zero_grad()
    for x in update.split(batch)[rank::world]:
        (F.mse_loss(model(x), x.sin()) / accum).backward()
    optimizer.step()
