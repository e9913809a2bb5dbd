"""Gaussian noise on the features, behind a draw from Python's generator."""

# expect: equivalent

import random

import torch
from mlp import Net, accuracy, cross_entropy, examples

from sweepgrad import Task


class Noisy(Net):
    def forward(self, x):
        h = self.features(x)
        return self.head(h + 0.1 * torch.randn_like(h) * (random.random() < 2))


def task(size=48):
    return Task(Noisy, examples(size), cross_entropy, eval=examples(23, seed=1), metrics=accuracy)
