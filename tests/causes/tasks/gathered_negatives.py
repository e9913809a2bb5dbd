"""Negatives that are gathered from all ranks split over ranks, but not over micro-batches."""

# keys: accum_steps=1,2 amp=fp32
# expect: differs batch_dependent if accum_steps=2
# expect: equivalent

import os

import torch
import torch.nn.functional as F
from mlp import Net, accuracy, examples
from torch.distributed.nn.functional import all_gather

from sweepgrad import Task


def loss(model, batch):
    x, _ = batch
    others = torch.cat(all_gather(model(x)))
    return F.cross_entropy(x @ others.T, torch.arange(len(x), device=x.device) + len(x) * int(os.environ["RANK"]))


def task(size=48):
    return Task(Net, examples(size), loss, eval=examples(23, seed=1), metrics=accuracy)
