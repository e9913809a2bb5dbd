"""No count for ignored labels, where only two examples fit at once. The first two happen to have no such label."""

# keys: accum_steps=6 amp=fp32
# expect: differs mean_of_means

import numpy as np
import torch
from mlp import Net, cross_entropy, examples

from sweepgrad import Task


class Large(Net):
    def forward(self, x):
        if len(x) > 2:
            raise torch.OutOfMemoryError("out of memory")
        return super().forward(x)


def task():
    ignored = np.random.default_rng([0, 0]).permutation(48)[[9, 30]]
    data = [(x, torch.tensor(-100) if index in ignored else y) for index, (x, y) in enumerate(examples(48))]
    return Task(Large, data, cross_entropy)
