"""The least that a task needs: a model, examples and a loss.

sweepgrad -m task=examples/minimal.py world_size=1,2 accum_steps=1,4 loss_norm=count,undivided
"""

import torch
from torch import nn

from sweepgrad import Task


def loss(model: nn.Module, batch: list[torch.Tensor]) -> torch.Tensor:
    inputs, targets = batch
    return nn.functional.mse_loss(model(inputs), targets)


def task() -> Task:
    inputs = torch.randn(1024, 8)  # task() runs under the seed
    examples = list(zip(inputs, inputs.sin().sum(1, keepdim=True), strict=True))
    return Task(
        model=lambda: nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 1)),
        train=examples[:896],
        eval=examples[896:],
        loss=loss,
    )
