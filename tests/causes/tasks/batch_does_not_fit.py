"""More than seven examples at once run out of memory."""

# expect: equivalent
# says: The whole batch did not run at once
# says: whole batch did not fit in memory
# says: so it accumulates 4 micro-batches of up to 6

import torch
from mlp import Net, accuracy, cross_entropy, examples

from sweepgrad import Task


class Large(Net):
    def forward(self, x):
        if len(x) > 7:
            raise torch.OutOfMemoryError("out of memory")
        return super().forward(x)


def task(size=48):
    return Task(Large, examples(size), cross_entropy, eval=examples(23, seed=1), metrics=accuracy)
