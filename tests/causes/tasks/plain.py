"""A plain classifier."""

# expect: equivalent

from mlp import Net, accuracy, cross_entropy, examples

from sweepgrad import Task


def task(size=48):
    return Task(Net, examples(size), cross_entropy, eval=examples(23, seed=1), metrics=accuracy)
