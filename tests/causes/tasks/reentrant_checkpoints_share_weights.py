"""Two reentrant checkpoints run one layer, so its gradient arrives twice."""

# expect: equivalent

import torch.nn.functional as F
from mlp import Net, accuracy, cross_entropy, examples
from torch.utils.checkpoint import checkpoint

from sweepgrad import Task


class Checkpointed(Net):
    def forward(self, x):
        h = self.first(x).tanh()
        for _ in range(2):
            h = checkpoint(self.block, h, use_reentrant=True)
        return self.head(h)

    def block(self, h):
        return F.dropout(self.second(h), 0.2, self.training)


def task(size=48):
    return Task(Checkpointed, examples(size), cross_entropy, eval=examples(23, seed=1), metrics=accuracy)
