"""Spectral norm takes one power iteration in every forward."""

# expect: differs batch_dependent
# has: first_step=1

from mlp import Net, accuracy, cross_entropy, examples
from torch import nn

from sweepgrad import Task


def model():
    net = Net()
    net.second = nn.utils.parametrizations.spectral_norm(net.second, n_power_iterations=1)
    return net


def task(size=48):
    return Task(model, examples(size), cross_entropy, eval=examples(23, seed=1), metrics=accuracy)
