"""One parameter is complex."""

# keys: amp=fp32
# expect: equivalent

import torch
from mlp import Net, accuracy, cross_entropy, examples
from torch import nn

from sweepgrad import Task


class Turning(Net):
    def __init__(self):
        super().__init__()
        self.turn = nn.Parameter(torch.randn(16, dtype=torch.cfloat))

    def forward(self, x):
        return self.head((self.features(x) * self.turn).imag)


def task(size=48):
    return Task(Turning, examples(size), cross_entropy, eval=examples(23, seed=1), metrics=accuracy)
