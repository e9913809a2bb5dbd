"""A path that only the compiler takes gives the same loss, and halves the gradient of the layers before it."""

# keys: compile=true amp=fp32 world_size=1 steps=1
# expect: differs compile_differs
# says: first.weight

import torch
from mlp import Net, cross_entropy, examples
from torch import nn

from sweepgrad import Task


class FastPath(nn.Module):
    def forward(self, x):
        return (x + x.detach()) / 2 if torch.compiler.is_compiling() else x


def task():
    return Task(lambda: Net(nn.Sequential(FastPath(), nn.Dropout(0.2))), examples(48), cross_entropy)
