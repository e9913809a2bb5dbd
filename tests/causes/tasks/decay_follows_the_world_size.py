"""The task's optimizer has a weight decay that grows with the ranks."""

# expect: differs update_differs
# says: weight_decay is 0.2, and the reference's 0.1

import torch
from mlp import Net, cross_entropy, examples

from sweepgrad import Task


def optimizer(model):
    return torch.optim.AdamW(model.parameters(), weight_decay=0.1 * torch.distributed.get_world_size())


def task():
    return Task(Net, examples(48), cross_entropy, optimizer=optimizer)
