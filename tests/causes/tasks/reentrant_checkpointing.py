"""Reentrant gradient checkpointing around dropout."""

# expect: equivalent

import torch.nn.functional as F
from mlp import Net, accuracy, cross_entropy, examples
from torch.utils.checkpoint import checkpoint

from sweepgrad import Task


class Checkpointed(Net):
    def forward(self, x):
        return self.head(checkpoint(self.block, self.first(x).tanh(), use_reentrant=True))

    def block(self, h):
        return F.dropout(self.second(h), 0.2, self.training)


def task(size=48):
    return Task(Checkpointed, examples(size), cross_entropy, eval=examples(23, seed=1), metrics=accuracy)
