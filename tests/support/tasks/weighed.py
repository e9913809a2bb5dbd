"""Tasks whose metric is the most resident memory that their rank has had."""

import resource

import torch
from torch import nn

from sweepgrad import Task


def weighed(model):
    rows = [(torch.tensor(row % 8), torch.tensor(row % 7)) for row in range(64)]
    return Task(
        model,
        rows,
        lambda model, batch: nn.functional.cross_entropy(model(batch[0]), batch[1]),
        eval=rows[:2],
        predict=lambda model, batch: (batch[1],),
        score=lambda _: {"peak_mib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024},
    )


def tied():
    """Nearly all of it is one tensor, which gets two gradients."""

    def model():
        net = nn.Sequential(nn.Embedding(24_000, 512), nn.Tanh(), nn.Linear(512, 24_000, bias=False))
        net[0].weight = net[2].weight
        return net

    return weighed(model)


def many_tensors():
    return weighed(lambda: nn.Sequential(nn.Embedding(8, 8), *(nn.Linear(8, 8) for _ in range(100))))
