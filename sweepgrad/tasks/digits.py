"""A classifier for 8 x 8 images of handwritten digits.

digits.csv.gz is the test set of "Optical Recognition of Handwritten Digits" by E. Alpaydin and C. Kaynak (1998, UCI
Machine Learning Repository, CC BY 4.0), as scikit-learn ships it. The copy spares an install of scikit-learn and SciPy.
"""

from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from sweepgrad.task import Task


def loss(model: nn.Module, batch: list[Tensor]) -> Tensor:
    return F.cross_entropy(model(batch[0]), batch[1])


def metrics(model: nn.Module, batch: list[Tensor]) -> dict[str, Tensor]:
    return {"accuracy": (model(batch[0]).argmax(1) == batch[1]).float().mean()}


def task(width: int = 64, dropout: float = 0.0) -> Task:
    table = torch.from_numpy(np.loadtxt(Path(__file__).with_name("digits.csv.gz"), delimiter=",", dtype=np.float32))
    images, labels = table[:, :64] / 16, table[:, 64].long()
    held_out = torch.arange(len(table)) % 6 == 0
    return Task(
        model=lambda: nn.Sequential(nn.Linear(64, width), nn.ReLU(), nn.Dropout(dropout), nn.Linear(width, 10)),
        train=TensorDataset(images[~held_out], labels[~held_out]),
        eval=TensorDataset(images[held_out], labels[held_out]),
        loss=loss,
        metrics=metrics,
    )
