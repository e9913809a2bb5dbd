"""An assignment to a DTensor's .data does not reach its shard, so the gradient is right and nothing is learnt."""

# keys: parallel=ddp,fsdp amp=fp32
# expect: differs write_lost if parallel=fsdp
# expect: equivalent

import torch
from mlp import Net, cross_entropy, examples

from sweepgrad import Task


class Descent(torch.optim.Optimizer):
    def step(self, closure=None):
        for group in self.param_groups:
            for p in group["params"]:
                p.data = p.data - group["lr"] * p.grad


def task():
    return Task(Net, examples(48), cross_entropy, optimizer=lambda model: Descent(model.parameters(), {"lr": 0.1}))
