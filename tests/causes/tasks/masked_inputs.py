"""A masked autoencoder, whose loss is a mean over all inputs."""

# expect: equivalent

import torch
from mlp import Net, accuracy, examples

from sweepgrad import Task


def loss(model, batch):
    hidden = torch.rand_like(batch[0]) < 0.3
    errors = (model(batch[0] * ~hidden) - batch[0]).square() * hidden
    return errors.mean()


def task(size=48):
    return Task(Net, examples(size), loss, eval=examples(23, seed=1), metrics=accuracy)
