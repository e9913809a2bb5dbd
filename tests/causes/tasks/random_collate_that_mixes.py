"""Mixup in the collate function takes one other example, which any layout can give it."""

# expect: equivalent

import numpy as np
from mlp import Net, cross_entropy, examples
from torch.utils.data import default_collate

from sweepgrad import Task


def collate(rows):
    x, y = default_collate(rows)
    return x.lerp(x.roll(1, 0), np.random.uniform(0, 0.3)), y


def task(size=48):
    return Task(Net, examples(size), cross_entropy, collate=collate)
