"""The loss is NaN from the start."""

# expect: inconclusive
# says: not finite

from mlp import Net, accuracy, cross_entropy, examples

from sweepgrad import Task


def loss(model, batch):
    return cross_entropy(model, batch) * float("nan")


def task(size=48):
    return Task(Net, examples(size), loss, eval=examples(23, seed=1), metrics=accuracy)
