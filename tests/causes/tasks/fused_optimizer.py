"""A fused AdamW."""

# expect: equivalent

import torch
from mlp import Net, accuracy, cross_entropy, examples

from sweepgrad import Task


def optimizer(model):
    return torch.optim.AdamW(model.parameters(), 0.01, fused=True)


def task(size=48):
    return Task(Net, examples(size), cross_entropy, optimizer=optimizer, eval=examples(23, seed=1), metrics=accuracy)
