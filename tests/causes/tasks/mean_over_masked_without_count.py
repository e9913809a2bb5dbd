"""A masked autoencoder, whose loss is a mean over the inputs that it happened to mask."""

# expect: differs mean_of_means
# says: Add count=
# has: first_step=1

import torch
from mlp import Net, accuracy, examples

from sweepgrad import Task


def loss(model, batch):
    hidden = torch.rand_like(batch[0]) < 0.3
    errors = (model(batch[0] * ~hidden) - batch[0]).square() * hidden
    return errors.sum() / hidden.sum()


def task(size=48):
    return Task(Net, examples(size), loss, eval=examples(23, seed=1), metrics=accuracy)
