"""A clamp in the forward that begins after the first update changes only FSDP's gathered copy."""

# keys: parallel=ddp,fsdp amp=fp32
# expect: differs write_lost if parallel=fsdp
# expect: equivalent

import torch
from mlp import Net, cross_entropy, examples

from sweepgrad import Task


def loss(model, batch):
    if model.trained:
        model.head.weight.data.clamp_(-0.1, 0.1)
    return cross_entropy(model, batch)


def optimizer(model):
    descent = torch.optim.SGD(model.parameters(), lr=0.1)
    descent.register_step_post_hook(lambda *_: setattr(model, "trained", True))
    return descent


def model():
    net = Net()
    net.trained = False
    return net


def task():
    return Task(model, examples(48), loss, optimizer=optimizer)
