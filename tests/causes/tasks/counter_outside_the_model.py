"""The loss grows with a counter that no probe can put back."""

# expect: inconclusive
# says: two different losses

import itertools

from mlp import Net, accuracy, cross_entropy, examples

from sweepgrad import Task

calls = itertools.count()


def loss(model, batch):
    return cross_entropy(model, batch) * (1 + next(calls))


def task(size=48):
    return Task(Net, examples(size), loss, eval=examples(23, seed=1), metrics=accuracy)
