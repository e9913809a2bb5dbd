"""A task that goes wrong on one rank, part of the way through, and counts how often each cell starts."""

import os
import signal
import time
from pathlib import Path

import psutil
import torch
from counting_net import Net, examples

from sweepgrad import Task


class Stream(torch.utils.data.IterableDataset):
    """Another order in each epoch, which it counts itself."""

    def __init__(self, examples):
        self.examples, self.epochs = examples, 0

    def __iter__(self):
        self.epochs += 1
        yield from (self.examples[index] for index in torch.randperm(len(self.examples)).roll(self.epochs))


def task(accident="none", pause=0.0, warms_up=False, streams=False):
    settings = Path(__file__).with_name("settings.txt")
    size = int(settings.read_text()) if settings.exists() else 64

    def model():
        if os.environ["RANK"] == "0" and "STARTS" in os.environ:
            with open(os.environ["STARTS"], "a") as file:
                file.write(f"{torch.initial_seed()} {os.environ['WORLD_SIZE']}\n")
        return Net()

    def loss(model, batch):
        model.seen += model.training
        time.sleep(pause)
        if os.environ["RANK"] == "1" and model.seen == 3 and not os.environ.get("MENDED"):
            if accident == "raise":
                raise ValueError("only rank 1 <b>raised</b> \x1b[31m")
            if accident == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            if accident == "memory":
                torch.empty(2**50)
            if accident == "hang":
                time.sleep(3600)
            if accident == "supervisor":
                os.kill(psutil.Process().parent().ppid(), signal.SIGKILL)  # The parent is this cell's lane.
                time.sleep(5)
        warm_up = 1 - 0.9 ** (model.calls + 1) if warms_up else 1  # from a plain attribute, which no state_dict holds
        return torch.nn.functional.cross_entropy(model(batch[0]), batch[1]) * warm_up

    def scheduler(optimizer, steps):
        return torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=steps)

    if streams:
        return Task(model, Stream(examples(size)), loss, eval=examples(8, seed=1), scheduler=scheduler)
    return Task(model, examples(size), loss, eval=examples(8, seed=1))
