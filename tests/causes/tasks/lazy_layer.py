"""The first layer learns its size from the first batch."""

# expect: equivalent

from mlp import Net, accuracy, cross_entropy, examples
from torch import nn

from sweepgrad import Task


def model():
    net = Net()
    net.first = nn.LazyLinear(16)
    return net


def task(size=48):
    return Task(model, examples(size), cross_entropy, eval=examples(23, seed=1), metrics=accuracy)
