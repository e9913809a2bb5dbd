"""Two terms with counts of their own. Some micro-batches have nothing to count for the second, whose mean is NaN."""

# expect: equivalent

import torch.nn.functional as F
from mlp import Net, accuracy, examples

from sweepgrad import Task


def loss(model, batch):
    x, y = batch
    out = model(x)
    return {"class": F.cross_entropy(out, y), "copy": 0.3 * (out - x)[y == 0].square().mean()}


def count(batch):
    return {"class": len(batch[1]), "copy": 6 * (batch[1] == 0).sum()}


def task(size=48):
    return Task(Net, examples(size), loss, count, eval=examples(23, seed=1), metrics=accuracy)
