"""Each cell's model makes a generator of its own, so none may be left over from the cell before."""

# expect: equivalent

import torch
from mlp import Net, accuracy, cross_entropy, examples
from torch import nn

from sweepgrad import Task


class Noise(nn.Module):
    def __init__(self):
        super().__init__()
        self.generator = torch.Generator().manual_seed(5)

    def forward(self, x):
        return x + torch.randn(x.shape, generator=self.generator).to(x)


def task(size=48):
    return Task(lambda: Net(Noise()), examples(size), cross_entropy, eval=examples(23, seed=1), metrics=accuracy)
