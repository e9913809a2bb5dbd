"""Each rank draws its own noise, so DDP's ranks drift apart though their gradients agree. Shards cannot."""

# keys: parallel=ddp,fsdp amp=fp32
# expect: differs ranks_not_synced if parallel=ddp
# expect: equivalent

import torch
from mlp import Net, cross_entropy, examples

from sweepgrad import Task


class Langevin(torch.optim.Optimizer):
    @torch.no_grad()
    def step(self, closure=None):
        for p in self.param_groups[0]["params"]:
            p.add_(p.grad + 0.1 * torch.randn_like(p), alpha=-0.1)


def task():
    return Task(Net, examples(48), cross_entropy, optimizer=lambda model: Langevin(model.parameters(), {"lr": 0.1}))
