"""The reference has to accumulate, which BatchNorm cannot do exactly. A cell on a larger GPU is not blamed for that."""

# keys: world_size=1 accum_steps=1 amp=fp32,bf16
# expect: differs batch_dependent if amp=fp32
# expect: equivalent
# says: so it accumulates 2 micro-batches of up to 12

import torch
from mlp import Net, cross_entropy, examples

from sweepgrad import Task

WITH_ROOM = set()  # The models of the bf16 cell stand for those on the larger GPU.


class Large(Net):
    def forward(self, x):
        if torch.is_autocast_enabled(x.device.type):
            WITH_ROOM.add(self)
        if len(x) > 12 and self not in WITH_ROOM:
            raise torch.OutOfMemoryError("out of memory")
        return super().forward(x)


def task():
    return Task(lambda: Large(torch.nn.BatchNorm1d(16)), examples(48), cross_entropy)
