"""The data set adds noise to each example that it gives."""

# expect: equivalent

import random

import torch
from mlp import Net, accuracy, cross_entropy, examples

from sweepgrad import Task


class Augmented(list):
    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x + 0.1 * torch.randn(6) * random.random(), y


def task(size=48):
    return Task(Net, Augmented(examples(size)), cross_entropy, eval=examples(23, seed=1), metrics=accuracy)
