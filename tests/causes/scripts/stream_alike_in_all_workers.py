"""Both workers of a rank read the same stream."""

# expect: differs duplicated_samples
# says: each of its workers

import itertools
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, IterableDataset
from toys import classifier, windows


class Stream(IterableDataset):
    def __iter__(self):
        generator = torch.Generator().manual_seed(rank)
        while True:
            x = torch.randn(5, generator=generator)
            yield x, x[:3].argmax()


batch, accum = int(sys.argv[1]), int(sys.argv[2])
dist.init_process_group("gloo")
rank = dist.get_rank()
model = DistributedDataParallel(classifier())
optimizer = torch.optim.SGD(model.parameters(), 0.1)

for window in itertools.islice(windows(DataLoader(Stream(), batch, num_workers=2), accum), 6):
    for x, y in window:
        (F.cross_entropy(model(x), y) / accum).backward()
    optimizer.step()
    optimizer.zero_grad()
