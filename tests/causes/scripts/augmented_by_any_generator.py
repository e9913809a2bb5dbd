"""Python and an unseeded NumPy generator augment the examples, and the loss is written by hand."""

# expect: equivalent
# has: unjudged=[]

import random
import sys

import numpy as np
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler
from toys import classifier, labelled_points


class Augmented(list):
    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x * random.uniform(0.5, 1) + np.random.default_rng().normal(), y


batch, accum = int(sys.argv[1]), int(sys.argv[2])
dist.init_process_group("gloo")
torch.manual_seed(0)
rows = Augmented(labelled_points(64))
net = classifier()
model = DistributedDataParallel(net)
optimizer = torch.optim.AdamW(net.parameters(), lr=0.01)
sampler = DistributedSampler(rows)
loader = DataLoader(rows, batch, sampler=sampler)

for epoch in range(2):
    sampler.set_epoch(epoch)
    for i, (x, y) in enumerate(loader, 1):
        loss = -model(x).log_softmax(1).gather(1, y[:, None]).mean()
        (loss / accum).backward()
        if i % accum == 0:
            optimizer.step()
            optimizer.zero_grad()
