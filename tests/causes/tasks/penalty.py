"""The loss has a weight penalty."""

# expect: equivalent

from mlp import Net, accuracy, cross_entropy, examples

from sweepgrad import Task


def loss(model, batch):
    return cross_entropy(model, batch) + 0.01 * model.head.weight.square().sum()


def task(size=48):
    return Task(Net, examples(size), loss, eval=examples(23, seed=1), metrics=accuracy)
