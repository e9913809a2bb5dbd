"""A layer that keeps 10 bits while torch allows TF32, and whose rounding follows the batch's size."""

# keys: amp=fp32
# expect: equivalent

import torch
from mlp import Net, cross_entropy, examples
from torch import nn

from sweepgrad import Task


class Coarse(nn.Module):
    def forward(self, x):
        if x.dtype != torch.float32 or not torch.backends.cudnn.allow_tf32:
            return (30 * x).sin()
        return (x * len(x)).half().float().mul(30 / len(x)).sin()  # A deep network magnifies rounding as much.


def task(size=48):
    return Task(lambda: Net(Coarse()), examples(size), cross_entropy)
