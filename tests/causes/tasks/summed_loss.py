"""The loss is a sum, where a task must give a mean."""

# expect: differs gradient_scale
# has: first_step=1

from mlp import Net, accuracy, cross_entropy, examples

from sweepgrad import Task


def loss(model, batch):
    return cross_entropy(model, batch) * len(batch[0])


def task(size=48):
    return Task(Net, examples(size), loss, eval=examples(23, seed=1), metrics=accuracy)
