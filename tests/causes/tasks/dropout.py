"""Dropout."""

# expect: equivalent

from mlp import Net, accuracy, cross_entropy, examples
from torch import nn

from sweepgrad import Task


def task(size=48):
    return Task(
        lambda: Net(nn.Dropout(0.4)), examples(size), cross_entropy, eval=examples(23, seed=1), metrics=accuracy
    )
