"""A class-weighted mean, with the count that it is over."""

# expect: equivalent
# says: The held-out accuracy is wrong: it is a mean over examples, and not over Task.count

from mlp import CLASS_WEIGHTS, Net, accuracy, examples, weighted_cross_entropy

from sweepgrad import Task


def count(batch):
    return CLASS_WEIGHTS[batch[1]].sum()


def task(size=48):
    return Task(Net, examples(size), weighted_cross_entropy, count, eval=examples(23, seed=1), metrics=accuracy)
