"""The loss is the square root of a mean."""

# expect: differs batch_dependent
# has: first_step=1

from mlp import Net, accuracy, cross_entropy, examples

from sweepgrad import Task


def loss(model, batch):
    return cross_entropy(model, batch).sqrt()


def task(size=48):
    return Task(Net, examples(size), loss, eval=examples(23, seed=1), metrics=accuracy)
