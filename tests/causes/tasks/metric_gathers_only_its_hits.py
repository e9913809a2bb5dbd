"""A metric adds up the hits of all ranks, and divides by its own rank's count."""

# expect: differs metric_mismatch

import torch.distributed as dist
from mlp import Net, cross_entropy, examples

from sweepgrad import Task


def accuracy(model, batch):
    hits = (model(batch[0]).argmax(1) == batch[1]).sum()
    dist.all_reduce(hits)
    return {"accuracy": hits / len(batch[1])}


def task():
    return Task(Net, examples(48), cross_entropy, eval=examples(61, seed=1), metrics=accuracy)
