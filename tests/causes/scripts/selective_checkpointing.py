"""Selective checkpointing keeps the results of some operations by their order, so no observer may add one."""

# keys: amp=bf16
# expect: equivalent

import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils import checkpoint

batch, accum = int(sys.argv[1]), int(sys.argv[2])
dist.init_process_group("gloo")
torch.manual_seed(0)
KEPT = [torch.ops.aten._to_copy.default, torch.ops.aten.addmm.default, torch.ops.aten.pow.Tensor_Scalar]


class Net(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(6, 12), nn.Tanh(), nn.Linear(12, 6))

    def block(self, x):
        with torch.autocast("cpu", torch.bfloat16, enabled=sys.argv[3] == "bf16", cache_enabled=False):
            return super().forward(x).float().pow(2).sin()

    def forward(self, x):
        def contexts():
            return checkpoint.create_selective_checkpoint_contexts(KEPT)

        return checkpoint.checkpoint(self.block, x, use_reentrant=False, context_fn=contexts)


model = nn.parallel.DistributedDataParallel(Net())
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
draws = torch.Generator().manual_seed(dist.get_rank())

for _ in range(5):
    for _ in range(accum):
        x = torch.randn(batch, 6, generator=draws)
        (F.mse_loss(model(x), x.sin()) / accum).backward()
    optimizer.step()
    optimizer.zero_grad()
