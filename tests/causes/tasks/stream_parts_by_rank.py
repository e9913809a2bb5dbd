"""A stream that starts alike on every rank, and then gives each its own examples."""

# expect: inconclusive
# says: other examples in another process

import torch
from mlp import Net, cross_entropy, examples

from sweepgrad import Task


class Shards(torch.utils.data.IterableDataset):
    def __iter__(self):
        yield from examples(30)
        yield from examples(100, seed=1 + torch.distributed.get_rank())


def task():
    return Task(Net, Shards(), cross_entropy)
