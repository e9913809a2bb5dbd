"""More than seven examples at once get the process killed, as when host memory runs out."""

# expect: equivalent
# says: The whole batch did not run at once
# says: whole batch got its process killed
# says: so it accumulates 4 micro-batches of up to 6

import os

from mlp import Net, accuracy, cross_entropy, examples

from sweepgrad import Task


class Large(Net):
    def forward(self, x):
        if len(x) > 7 and self.training:
            os.kill(os.getpid(), 9)
        return super().forward(x)


def task(size=48):
    return Task(Large, examples(size), cross_entropy, eval=examples(23, seed=1), metrics=accuracy)
