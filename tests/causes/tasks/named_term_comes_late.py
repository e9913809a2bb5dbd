"""A term ties the examples of its batch together, and first has something to count in the second update."""

# expect: differs batch_dependent
# says: in the loss term spread
# has: first_step=2

import numpy as np
import torch.nn.functional as F
from mlp import Net, examples

from sweepgrad import Task


def loss(model, batch):
    x, y, rare = batch
    out = model(x)
    return {"class": F.cross_entropy(out, y), "spread": (out - out.mean(0))[rare].square().mean()}


def task():
    late = np.random.default_rng([0, 0]).permutation(48)[24::2]
    data = [(x, y, index in late) for index, (x, y) in enumerate(examples(48))]
    return Task(Net, data, loss, lambda batch: {"class": len(batch[2]), "spread": batch[2].sum()})
