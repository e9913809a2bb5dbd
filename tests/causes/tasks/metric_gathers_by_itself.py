"""A metric all-reduces its own counts, and the three held-out batches do not divide among the ranks."""

# expect: equivalent

import torch
import torch.distributed as dist
from mlp import Net, cross_entropy, examples

from sweepgrad import Task


def accuracy(model, batch):
    hits = model(batch[0]).argmax(1) == batch[1]
    counts = torch.stack([hits.sum(), torch.ones_like(hits).sum()])
    dist.all_reduce(counts)
    return {"accuracy": counts[0] / counts[1]}


def task():
    return Task(Net, examples(48), cross_entropy, eval=examples(61, seed=1), metrics=accuracy)
