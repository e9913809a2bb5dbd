"""One layer is TorchScript."""

# expect: equivalent

import torch
from mlp import Net, accuracy, cross_entropy, examples

from sweepgrad import Task


def model():
    net = Net()
    net.second = torch.jit.script(net.second)
    return net


def task(size=48):
    return Task(model, examples(size), cross_entropy, eval=examples(23, seed=1), metrics=accuracy)
