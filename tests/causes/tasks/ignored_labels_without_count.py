"""Some labels are ignored, and no count says so."""

# expect: differs mean_of_means
# says: Add count=
# has: first_step=1

import torch
from mlp import Net, cross_entropy, examples

from sweepgrad import Task


def task(size=48):
    train = [(x, y if y < 5 else torch.tensor(-100)) for x, y in examples(size)]
    return Task(Net, train, cross_entropy)
