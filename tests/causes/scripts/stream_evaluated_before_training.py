"""An evaluation reads the stream's first examples after the training loop has fetched them."""

# expect: equivalent
# has: unjudged=[]

import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, IterableDataset
from toys import classifier, windows


class Stream(IterableDataset):
    def __iter__(self):
        generator = torch.Generator().manual_seed(dist.get_rank())
        for _ in range(64 // dist.get_world_size()):
            x = torch.randn(5, generator=generator)
            yield x, x[:3].argmax()


batch, accum = int(sys.argv[1]), int(sys.argv[2])
dist.init_process_group("gloo")
model = DistributedDataParallel(classifier())
optimizer = torch.optim.SGD(model.parameters(), 0.1)

for step, window in enumerate(windows(DataLoader(Stream(), batch), accum)):
    if step == 0:
        with torch.no_grad():
            model.module(next(iter(DataLoader(Stream(), batch)))[0])
    for x, y in window:
        (F.cross_entropy(model(x), y) / accum).backward()
    optimizer.step()
    optimizer.zero_grad()
