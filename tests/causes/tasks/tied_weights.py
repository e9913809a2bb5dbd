"""Two layers share one weight."""

# expect: equivalent

from mlp import Net, accuracy, cross_entropy, examples
from torch import nn

from sweepgrad import Task


class Tied(Net):
    def __init__(self):
        super().__init__()
        self.third = nn.Linear(16, 16)
        self.third.weight = self.second.weight

    def forward(self, x):
        return self.head(self.third(self.features(x).relu()))


def task(size=48):
    return Task(Tied, examples(size), cross_entropy, eval=examples(23, seed=1), metrics=accuracy)
