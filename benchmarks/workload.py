"""The models that the benchmarks train, as tasks."""

import torch
from torch import nn

from sweepgrad import Task


def loss(model: nn.Module, batch: list[torch.Tensor]) -> torch.Tensor:
    return nn.functional.cross_entropy(model(batch[0]), batch[1])


def many_tensors() -> Task:
    """A tiny model with 200 of them."""
    return task(width=8, depth=98)


def task(width: int = 64, depth: int = 1) -> Task:
    """A 64-64-64-10 MLP on 2,048 rows. width=1600, depth=4 has 10.4 million parameters."""
    generator = torch.Generator().manual_seed(0)
    rows = torch.randn(2048, 64, generator=generator)
    labels = (rows @ torch.randn(64, 10, generator=generator)).argmax(1)

    def model() -> nn.Module:
        hidden = [layer for _ in range(depth) for layer in (nn.Linear(width, width), nn.ReLU())]
        return nn.Sequential(nn.Linear(64, width), nn.ReLU(), *hidden, nn.Linear(width, 10))

    return Task(model=model, train=torch.utils.data.TensorDataset(rows, labels), loss=loss)
