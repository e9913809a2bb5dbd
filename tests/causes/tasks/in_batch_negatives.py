"""A contrastive loss takes its negatives from the micro-batch."""

# expect: differs batch_dependent
# has: first_step=1

import torch
import torch.nn.functional as F
from mlp import Net, accuracy, examples

from sweepgrad import Task


def loss(model, batch):
    x, _ = batch
    return F.cross_entropy(model(x) @ x.T, torch.arange(len(x), device=x.device))


def task(size=48):
    return Task(Net, examples(size), loss, eval=examples(23, seed=1), metrics=accuracy)
