"""Each process makes other data."""

# expect: inconclusive
# says: other examples in another process

import os

from mlp import Net, accuracy, cross_entropy, examples

from sweepgrad import Task


def task(size=48):
    return Task(Net, examples(size, seed=os.getpid()), cross_entropy, eval=examples(23, seed=1), metrics=accuracy)
