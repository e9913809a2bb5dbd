"""Most labels are ignored, so some micro-batches have nothing to count."""

# expect: equivalent

import torch
from mlp import Net, cross_entropy, examples

from sweepgrad import Task


def task(size=48):
    train = [(x, y if y < 2 else torch.tensor(-100)) for x, y in examples(size)]
    return Task(Net, train, cross_entropy, count=lambda batch: (batch[1] >= 0).sum())
