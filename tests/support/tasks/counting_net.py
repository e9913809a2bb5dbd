"""The model and data of accidents.py, in a module of their own as a user's would be."""

import torch
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(6, 16), nn.Dropout(0.4), nn.Tanh(), nn.Linear(16, 6))
        self.calls = 0
        self.register_buffer("seen", torch.zeros(()))
        self.register_buffer("view", torch.arange(3.0).expand(2, 3))

    def forward(self, x):
        self.calls += 1
        return self.layers(x)


def examples(count, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [(x, x.argmax()) for x in torch.randn(count, 6, generator=generator)]
