"""The collate function masks inputs at random."""

# expect: equivalent

import torch
from mlp import Net, accuracy, cross_entropy, examples
from torch.utils.data import default_collate

from sweepgrad import Task


def collate(rows):
    x, y = default_collate(rows)
    return x * (torch.rand_like(x) > 0.2), y


def task(size=48):
    return Task(Net, examples(size), cross_entropy, collate=collate, eval=examples(23, seed=1), metrics=accuracy)
