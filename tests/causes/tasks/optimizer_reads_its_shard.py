"""The step is divided by the size of this rank's part of the gradient, which under DDP is all of it."""

# keys: parallel=ddp,fsdp amp=fp32
# expect: differs update_differs if parallel=fsdp
# expect: equivalent

import torch
from mlp import Net, cross_entropy, examples

from sweepgrad import Task


class Normalised(torch.optim.Optimizer):
    @torch.no_grad()
    def step(self, closure=None):
        for p in self.param_groups[0]["params"]:
            own = p.grad.to_local() if hasattr(p.grad, "to_local") else p.grad
            p.add_(p.grad, alpha=-0.01 / float(own.square().mean().sqrt()))


def task():
    return Task(Net, examples(48), cross_entropy, optimizer=lambda model: Normalised(model.parameters(), {"lr": 0.01}))
