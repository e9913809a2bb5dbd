"""The optimizer all-reduces a gradient that is already the mean."""

# expect: differs update_differs

import torch
from mlp import Net, cross_entropy, examples

from sweepgrad import Task


class Summing(torch.optim.SGD):
    def step(self, closure=None):
        for parameter in self.param_groups[0]["params"]:
            torch.distributed.all_reduce(parameter.grad)
        super().step()


def task():
    return Task(Net, examples(48), cross_entropy, optimizer=lambda model: Summing(model.parameters(), lr=0.01))
