"""The batch is standardised before the model sees it, and no DataLoader shows it before that."""

# expect: inconclusive
# says: computed from its whole micro-batch

import sys

import numpy as np
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from toys import classifier

batch, accum = int(sys.argv[1]), int(sys.argv[2])
dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
inputs = torch.randn(500, 5)
labels = inputs[:, :3].argmax(1)
net = classifier()
model = DistributedDataParallel(net)
optimizer = torch.optim.AdamW(net.parameters(), lr=0.01)
generator = np.random.default_rng(rank)


def draw():
    chosen = generator.integers(len(inputs), size=batch)
    return inputs[chosen] - inputs[chosen].mean(0), labels[chosen]


ahead = draw()
for _ in range(6):
    for _ in range(accum):
        x, y = ahead
        loss = -model(x).log_softmax(1)[torch.arange(len(y)), y].mean()
        ahead = draw()
        (loss / accum).backward()
    optimizer.step()
    optimizer.zero_grad()
