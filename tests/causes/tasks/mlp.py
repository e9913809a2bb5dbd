"""The model, the data and the losses that the tasks in this folder start from."""

import torch
import torch.nn.functional as F
from torch import nn

CLASS_WEIGHTS = torch.tensor([1.0, 5.0, 0.2, 3.0, 1.0, 0.5])


class Net(nn.Module):
    def __init__(self, middle=None):
        super().__init__()
        self.first, self.second, self.head = nn.Linear(6, 16), nn.Linear(16, 16), nn.Linear(16, 6)
        self.middle = middle or nn.Identity()
        # Models often hold a counter and an expanded buffer. Every probe has to put both back as they were.
        self.calls = 0
        self.register_buffer("view", torch.arange(3.0).expand(2, 3))

    def features(self, x):
        self.calls += 1
        return self.second(self.middle(self.first(x)).tanh())

    def forward(self, x):
        return self.head(self.features(x))


def examples(count, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [(x, x.argmax()) for x in torch.randn(count, 6, generator=generator)]


def cross_entropy(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def weighted_cross_entropy(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1], weight=CLASS_WEIGHTS.to(batch[0]))


def accuracy(model, batch):
    return {"accuracy": (model(batch[0]).argmax(1) == batch[1]).float().mean()}
