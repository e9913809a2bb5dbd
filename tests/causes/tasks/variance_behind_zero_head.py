"""A variance over the batch, which a zero last layer hides in the first update."""

# expect: differs batch_dependent
# has: first_step=1

from mlp import Net, accuracy, cross_entropy, examples
from torch import nn

from sweepgrad import Task


def model():
    net = Net()
    nn.init.zeros_(net.head.weight)
    return net


def loss(model, batch):
    return cross_entropy(model, batch) + model(batch[0]).var(0).sum()


def task(size=48):
    return Task(model, examples(size), loss, eval=examples(23, seed=1), metrics=accuracy)
