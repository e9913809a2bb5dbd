"""The loss depends on the world size. A replay shares the process, so only the reference can show it."""

# expect: differs unexplained
# has: first_step=1

import os

from mlp import Net, accuracy, cross_entropy, examples

from sweepgrad import Task


def loss(model, batch):
    return cross_entropy(model, batch) + (int(os.environ["WORLD_SIZE"]) - 1) * model.head.bias[0]


def task(size=48):
    return Task(Net, examples(size), loss, eval=examples(23, seed=1), metrics=accuracy)
