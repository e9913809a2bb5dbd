"""A task that keeps its data in a file of a fixed name, and reads it again in every update."""

import time

import torch

from sweepgrad import Task


def task(scale=1.0):
    torch.save(torch.tensor(scale), "scale.pt")

    def loss(model, batch):
        time.sleep(0.02)
        if torch.load("scale.pt") != scale:
            raise ValueError("Another cell has written its own.")
        return model(batch).square().mean() * scale

    return Task(model=lambda: torch.nn.Linear(2, 1), train=torch.arange(32.0).view(16, 2) / 32, loss=loss)
