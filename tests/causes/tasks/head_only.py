"""The optimizer holds only the last layer."""

# expect: equivalent

import torch
from mlp import Net, accuracy, cross_entropy, examples

from sweepgrad import Task


def optimizer(model):
    return torch.optim.SGD(model.head.parameters(), 0.1, momentum=0.9)


def task(size=48):
    return Task(Net, examples(size), cross_entropy, optimizer=optimizer, eval=examples(23, seed=1), metrics=accuracy)
