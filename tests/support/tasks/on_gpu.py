"""A convolutional task that checks what it is given on a GPU, and can die once in mid-run."""

import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

from sweepgrad import Task


class Net(nn.Module):
    def __init__(self):
        print("left over:", torch.cuda.memory_allocated())
        print("runs on:", torch.cuda.get_device_properties(torch.cuda.current_device()).uuid)
        super().__init__()
        self.convolution, self.wide, self.head = nn.Conv1d(4, 8, 3, bias=False), nn.Linear(32, 4096), nn.Linear(4096, 4)
        self.also_head = self.head
        self.lengths = torch.tensor([6, 6])  # It stays on the host, as pack_padded_sequence wants.
        self.updates = 0

    def forward(self, x):
        assert self.lengths.is_cpu
        with torch.backends.cudnn.flags(enabled=True):  # This also allows TF32.
            hidden = self.convolution(x * len(x)) / len(x)
        return self.head(self.wide((300 * hidden).sin().flatten(1)))


def task(copy=0, dies_at=None):
    rows = torch.randn(48, 4, 6, generator=torch.Generator().manual_seed(0))
    data = torch.utils.data.TensorDataset(rows, rows.sum(2).argmax(1))

    def loss(model, batch):
        if model.training and not model.updates:
            print("held back:", torch.cuda.memory_reserved() - torch.cuda.memory_allocated())
        if not model.training:
            print("evaluated in:", torch.backends.cudnn.conv.fp32_precision)
        model.updates += model.training
        if model.updates == dies_at and not (died := Path("died")).exists():
            died.touch()
            os._exit(1)
        return nn.functional.cross_entropy(model(batch[0]), batch[1])

    print("the task's own collectives:", dist.get_backend_config())
    return Task(Net, data, loss, eval=data)
