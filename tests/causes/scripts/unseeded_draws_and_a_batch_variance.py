"""Each rank draws its own examples with no seed, and the loss holds their variance."""

# keys: accum_steps=1
# expect: differs batch_dependent

import sys

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from toys import classifier

dist.init_process_group("gloo")
model = DistributedDataParallel(classifier())
optimizer = torch.optim.SGD(model.parameters(), 0.1)

for _ in range(4):
    y = model(torch.randn(int(sys.argv[1]), 5))
    (y.square().mean() - y.var(0, correction=0).mean()).backward()
    optimizer.step()
    optimizer.zero_grad()
