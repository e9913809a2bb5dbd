"""A float32 constant keeps the model from running in float64."""

# expect: equivalent
# says: did not run in float64

import torch
from mlp import Net, accuracy, cross_entropy, examples

from sweepgrad import Task


class WithConstant(Net):
    def forward(self, x):
        return super().forward(x @ torch.eye(6, device=x.device))


def task(size=48):
    return Task(WithConstant, examples(size), cross_entropy, eval=examples(23, seed=1), metrics=accuracy)
