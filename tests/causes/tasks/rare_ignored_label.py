"""One label in 96 is ignored. It is found whichever update holds it."""

# keys: world_size=1 amp=fp32 seed=0,1,2,3
# expect: differs mean_of_means

import torch
from mlp import Net, cross_entropy, examples

from sweepgrad import Task


def task():
    train = [(x, torch.tensor(-100) if i == 11 else y) for i, (x, y) in enumerate(examples(96))]
    return Task(Net, train, cross_entropy)
