"""NumPy's, torch's and Python's generators, one of them made at its first use."""

# expect: equivalent

import random

import numpy as np
import torch
from mlp import Net, cross_entropy, examples
from torch.utils.data import default_collate

from sweepgrad import Task


class Noisy(list):
    generator = np.random.default_rng(1)

    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x + self.generator.normal(), y


class Masking:
    generator = None

    def __call__(self, rows):
        self.generator = self.generator or torch.Generator().manual_seed(2)
        x, y = default_collate(rows)
        return x * (torch.rand(x.shape, generator=self.generator) > 0.2), y


def task(size=48):
    sampling = random.Random(3)

    def metrics(model, batch):
        return {"sampled": model(batch[0])[:, sampling.randrange(6)].mean()}

    return Task(
        Net, Noisy(examples(size)), cross_entropy, eval=Noisy(examples(23, 1)), metrics=metrics, collate=Masking()
    )
