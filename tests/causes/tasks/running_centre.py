"""Each forward moves a buffer that the next one subtracts."""

# expect: differs batch_dependent
# has: first_step=1

import torch
from mlp import Net, accuracy, cross_entropy, examples

from sweepgrad import Task


class Centred(Net):
    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(16))

    def forward(self, x):
        h = self.features(x) - self.centre.clone()
        self.centre += 0.5 * h.detach().mean(0) * self.training
        return self.head(h)


def task(size=48):
    return Task(Centred, examples(size), cross_entropy, eval=examples(23, seed=1), metrics=accuracy)
