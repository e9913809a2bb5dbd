"""The ranks have unequal shares, under join()."""

# expect: inconclusive

import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader
from toys import classifier, labelled_points

batch, accum = int(sys.argv[1]), int(sys.argv[2])
dist.init_process_group("gloo")
torch.manual_seed(0)
rows = labelled_points(64)
net = classifier()
model = DistributedDataParallel(net)
optimizer = torch.optim.SGD(net.parameters(), 0.1)
loader = DataLoader(rows[: 16 + 32 * dist.get_rank()], batch)

for _ in range(2):
    with model.join():
        for i, (x, y) in enumerate(loader, 1):
            loss = F.cross_entropy(model(x), y)
            (loss / accum).backward()
            if i % accum == 0:
                optimizer.step()
                optimizer.zero_grad()
