"""Sines of large angles lose their phase in either low precision, unless the product is kept in fp32."""

# keys: amp=fp32,bf16,fp16
# expect: equivalent if amp=fp32
# expect: differs precision_loss

import torch
from mlp import Net, cross_entropy, examples
from torch import nn

from sweepgrad import Task


class Clock(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("frequencies", 3000 * torch.rand(6, 6))

    def forward(self, x):
        return (x @ self.frequencies).to(x.dtype).sin()


def task(size=48):
    return Task(lambda: nn.Sequential(Clock(), Net()), examples(size), cross_entropy)
