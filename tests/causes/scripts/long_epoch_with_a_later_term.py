"""A sum is added to the loss from the seventh update of a long epoch on."""

# keys: steps=8
# expect: differs gradient_scale
# has: first_step=7

import sys

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
from toys import classifier

batch, accum = int(sys.argv[1]), int(sys.argv[2])
dist.init_process_group("gloo")
torch.manual_seed(0)
inputs = torch.randn(40_008, 5)
rows = TensorDataset(inputs, inputs[:, :3].argmax(1))
net = classifier()
model = DistributedDataParallel(net)
optimizer = torch.optim.AdamW(net.parameters(), lr=0.01)
sampler = DistributedSampler(rows)
loader = DataLoader(rows, batch, sampler=sampler)

for epoch in range(2):
    sampler.set_epoch(epoch)
    for i, (x, y) in enumerate(loader, 1):
        loss = -model(x).log_softmax(1).gather(1, y[:, None]).mean()
        if i > 6 * accum:
            loss = loss + 0.01 * model(x).square().sum()
        window = min(accum, len(loader) - (i - 1) // accum * accum)
        (loss / window).backward()
        if i % accum == 0 or i == len(loader):
            optimizer.step()
            optimizer.zero_grad()
