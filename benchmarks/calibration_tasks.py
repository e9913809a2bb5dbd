"""Correct tasks of six shapes, and a way to put a known error into the gradient that the optimizer gets."""

import dataclasses
import random

import torch
from torch import nn

from sweepgrad import Task
from sweepgrad.tasks import digits, text
from sweepgrad.training.clipper import Clipper

_init, _unscaled = Clipper.__init__, Clipper.unscaled


def _convolutional() -> nn.Module:
    layers = [nn.Unflatten(1, (1, 8, 8)), nn.Conv2d(1, 4, 3), nn.GroupNorm(2, 4), nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(36, 10))


class _Noisy(list):
    def __getitem__(self, index: int):
        image, label = super().__getitem__(index)
        return image.roll(random.randint(-1, 1)) + 0.1 * torch.randn_like(image), label


def _augmented() -> Task:
    plain = digits.task(dropout=0.1)
    return dataclasses.replace(plain, train=_Noisy(plain.train[index] for index in range(len(plain.train))))


def _regression() -> Task:
    """One output: its bias is a tensor of one element, whose noise is the hardest to measure."""
    rows = torch.randn(150, 5)
    return Task(
        model=lambda: nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 1)),
        train=torch.utils.data.TensorDataset(rows, rows[:, :1] * rows[:, 1:2]),
        loss=lambda model, batch: nn.functional.mse_loss(model(batch[0]), batch[1]),
    )


def _inject(error: float, where: str) -> None:
    """Noise of a given relative size, in a direction that no rule knows."""

    def unscaled(clip: Clipper) -> None:
        if clip.low_precision or where != "low precision":
            generator = torch.Generator().manual_seed(0)
            for gradient in clip.gradients()[-1 if where == "last bias" else 0 :]:
                noise = torch.randn(gradient.shape, generator=generator).to(gradient)
                gradient.add_(noise, alpha=error * float(gradient.norm() / noise.norm()))
        _unscaled(clip)

    def init(clip: Clipper, cell, *rest) -> None:
        _init(clip, cell, *rest)
        clip.low_precision = cell.amp != "fp32"

    Clipper.unscaled, Clipper.__init__ = unscaled, init


def task(model: str, error: float = 0.0, where: str = "every tensor") -> Task:
    if error:
        _inject(error, where)
    tasks = {
        "mlp": digits.task,
        "dropout": lambda: digits.task(dropout=0.3),
        "augmented": _augmented,
        "cnn": lambda: dataclasses.replace(digits.task(), model=_convolutional),
        "transformer": lambda: text.task(width=16, length=12, dropout=0.1),
        "regression": _regression,
    }
    return dataclasses.replace(tasks[model](), eval=None)
