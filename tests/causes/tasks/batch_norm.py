"""BatchNorm sees one micro-batch at a time."""

# expect: differs batch_dependent
# has: first_step=1

from mlp import Net, accuracy, cross_entropy, examples
from torch import nn

from sweepgrad import Task


def task(size=48):
    return Task(
        lambda: Net(nn.BatchNorm1d(16)), examples(size), cross_entropy, eval=examples(23, seed=1), metrics=accuracy
    )
