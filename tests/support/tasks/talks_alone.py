"""A task whose loss calls a collective on rank 0 alone, from its third forward on."""

import torch
import torch.distributed as dist
from torch.utils.data import TensorDataset

from sweepgrad import Task


def task():
    calls = []

    def loss(model, batch):
        calls.append(None)
        if len(calls) > 2 and dist.get_rank() == 0:
            dist.barrier()  # <- talks_alone
        return torch.nn.functional.cross_entropy(model(batch[0]), batch[1])

    return Task(lambda: torch.nn.Linear(4, 3), TensorDataset(torch.randn(64, 4), torch.randint(3, (64,))), loss)
