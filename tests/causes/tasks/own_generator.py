"""The loss draws noise from a generator of its own."""

# expect: equivalent

import torch
from mlp import Net, accuracy, cross_entropy, examples

from sweepgrad import Task

generator = torch.Generator()


def loss(model, batch):
    noise = torch.randn(batch[0].shape, generator=generator).to(batch[0].device)
    return cross_entropy(model, (batch[0] + noise, batch[1]))


def task(size=48):
    return Task(Net, examples(size), loss, eval=examples(23, seed=1), metrics=accuracy)
