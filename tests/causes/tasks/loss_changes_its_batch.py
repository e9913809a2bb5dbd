"""The batch is a dict, and the loss pops from it and changes it in place."""

# expect: equivalent

import torch.nn.functional as F
from mlp import Net, examples

from sweepgrad import Task


def loss(model, batch):
    return F.cross_entropy(model(batch["x"].mul_(2)), batch.pop("labels"))


def task(size=48):
    return Task(Net, [{"x": x, "labels": y} for x, y in examples(size)], loss)
