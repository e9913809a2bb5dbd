"""A correct loop that counts by itself, and so does not notice when the middle of its epoch is cut out."""

# keys: steps=8
# expect: inconclusive
# says: counts its way to the end

import math
import sys

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
from toys import classifier

batch, accum = int(sys.argv[1]), int(sys.argv[2])
dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
inputs = torch.randn(40_008, 5)
rows = TensorDataset(inputs, inputs[:, :3].argmax(1))
net = classifier()
model = DistributedDataParallel(net)
optimizer = torch.optim.AdamW(net.parameters(), lr=0.01)
sampler = DistributedSampler(rows)
loader = DataLoader(rows, batch, sampler=sampler)
length = math.ceil(len(rows) / world / batch)

for epoch in range(2):
    sampler.set_epoch(epoch)
    i = 0
    for x, y in loader:
        i += 1  # noqa: SIM113
        loss = -model(x).log_softmax(1).gather(1, y[:, None]).mean()
        window = min(accum, length - (i - 1) // accum * accum)
        (loss / window).backward()
        if i % accum == 0 or i == length:
            optimizer.step()
            optimizer.zero_grad()
