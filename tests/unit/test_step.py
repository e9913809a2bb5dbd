"""The step itself, in this process, on one rank."""

import sys

import torch
import torch.distributed as dist
from torch.overrides import TorchFunctionMode

from sweepgrad import Task
from sweepgrad.runtime.group import Group
from sweepgrad.runtime.meeting import RankInfo
from sweepgrad.runtime.terms import UNNAMED
from sweepgrad.spec.cell import Cell
from sweepgrad.training.data import GlobalBatch
from sweepgrad.training.ddp import Replicated
from sweepgrad.training.loader import MicroBatch
from sweepgrad.training.replica import Objective
from sweepgrad.training.step import step


class Reads(TorchFunctionMode):
    """Counts the calls that would make the host wait for a GPU. The optimizer's own are left out."""

    count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        waits = getattr(func, "__name__", "") in ("item", "tolist", "cpu", "numpy", "__bool__", "__float__", "__int__")
        self.count += waits and "torch/optim" not in sys._getframe(1).f_code.co_filename
        return func(*args, **kwargs or {})


def reads(layers, accum_steps):
    device = torch.device("cpu")
    group = Group(RankInfo(0, 1, 0, 1, 1, 1), device, None, {})
    model = torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(layers)))
    task = Task(lambda: model, [], lambda model, batch: model(batch).square().mean() / 1000)
    cell = Cell(accum_steps=accum_steps, amp="fp16", sync="every")
    counts = [{UNNAMED: 3.0}] * accum_steps
    update = GlobalBatch(1, [MicroBatch(torch.ones(3, 2), counts[0])] * accum_steps, 3 * accum_steps, counts)
    replica, optimizer = Replicated(Objective(task, model, device), group, False), torch.optim.SGD(model.parameters())
    replica.refresh()
    with Reads() as counter:
        step(cell, replica, optimizer, torch.amp.GradScaler("cpu"), update)
    return counter.count


def test_reads_from_the_device_grow_with_neither_micro_batches_nor_parameters():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        assert 0 < reads(layers=1, accum_steps=1) == reads(layers=8, accum_steps=6) <= 4
    finally:
        dist.destroy_process_group()
