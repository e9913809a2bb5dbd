"""The collate function adds noise, and centres on its own batch."""

# expect: differs batch_dependent
# says: when its companions change

import torch
from mlp import Net, cross_entropy, examples
from torch.utils.data import default_collate

from sweepgrad import Task


def collate(rows):
    x, y = default_collate(rows)
    return x - x.mean(0) + 0.1 * torch.randn_like(x), y


def task(size=48):
    return Task(Net, examples(size), cross_entropy, collate=collate)
