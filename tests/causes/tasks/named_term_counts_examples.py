"""A small term is a mean over some of the examples, and is counted as one over all."""

# expect: differs mean_of_means
# says: the loss term copy is a mean over something other

import torch.nn.functional as F
from mlp import Net, examples

from sweepgrad import Task


def loss(model, batch):
    x, y = batch
    out = model(x)
    return {"class": F.cross_entropy(out, y), "copy": 1e-7 * (out - x)[x > 0].square().mean()}


def task():
    return Task(Net, examples(48), loss)
