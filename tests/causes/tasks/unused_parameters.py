"""One parameter is frozen, one layer is never used, and one only by rare examples."""

# expect: equivalent
# says: never.bias and never.weight never got a gradient

from mlp import Net, accuracy, cross_entropy, examples
from torch import nn

from sweepgrad import Task


class Branching(Net):
    def __init__(self):
        super().__init__()
        self.first.bias.requires_grad_(False)
        self.never, self.rarely = nn.Linear(2, 2), nn.Linear(16, 16)

    def forward(self, x):
        h = self.features(x)
        if (chosen := x[:, 0] > 1.5).any():
            h = h + self.rarely(h) * chosen[:, None]
        return self.head(h)


def task(size=48):
    return Task(Branching, examples(size), cross_entropy, eval=examples(23, seed=1), metrics=accuracy)
