"""The weights are stored in bf16, and the steps are too small for that."""

# keys: amp=fp32 lr=0.00001 accum_steps=1 world_size=1
# expect: differs updates_rounded_away

import torch.nn.functional as F
from mlp import Net, examples

from sweepgrad import Task


def loss(model, batch):
    return F.cross_entropy(model(batch[0].to(model.head.weight)).float(), batch[1])


def task(size=48):
    return Task(lambda: Net().bfloat16(), examples(size), loss)
