"""A cell's optimizer and the learning rate of each update. The cell's keys override the task's own."""

import contextlib
import inspect
import math
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from sweepgrad.errors import TaskError
from sweepgrad.spec.cell import Cell
from sweepgrad.task import Task
from sweepgrad.training.loading import blaming_the_task

DEFAULT_LR = {"adamw": 3e-3, "adam": 3e-3, "sgd": 0.1}
OPTIMIZERS = {"adamw": torch.optim.AdamW, "adam": torch.optim.Adam, "sgd": torch.optim.SGD}
TO_THE_FIELD = "Return the optimizer alone, and give the Task scheduler=lambda optimizer, steps: ..."
MOST_SKIPPED = 10_000  # steps of a scheduler that `ignores_lr` takes, which bounds its time in a long run


def build_optimizer(task: Task, model: nn.Module, cell: Cell) -> tuple[Optimizer, str]:
    """The optimizer and its name."""
    optimizer: Optimizer
    if cell.optimizer == "auto" and task.optimizer:
        with blaming_the_task("Task.optimizer(model)"):
            optimizer = task.optimizer(model)
        _check(optimizer, model)
        name = type(optimizer).__name__.lower()
    else:
        name = "adamw" if cell.optimizer == "auto" else cell.optimizer
        optimizer = OPTIMIZERS[name]([p for p in model.parameters() if p.requires_grad], lr=DEFAULT_LR[name])
    if cell.lr is not None:
        _set(optimizer, "lr", cell.lr)
    if cell.weight_decay is not None:
        if not any("weight_decay" in group for group in optimizer.param_groups):
            raise TaskError(f"weight_decay={cell.weight_decay} is set, but {name} has no weight decay. Remove the key.")
        _set(optimizer, "weight_decay", cell.weight_decay)
    return optimizer, name


def highest(optimizer: Optimizer, setting: str) -> float:
    return max(float(group.get(setting) or 0) for group in optimizer.param_groups)  # Adafactor's lr may be None.


def _set(optimizer: Optimizer, setting: str, value: float) -> None:
    """Parameter groups keep their ratios."""
    before = highest(optimizer, setting)
    for group in optimizer.param_groups:
        group[setting] = value * (float(group.get(setting) or 0) / before if before else 1.0)


def _check(optimizer: Any, model: nn.Module) -> None:
    if not isinstance(optimizer, Optimizer):
        with_more = isinstance(optimizer, tuple | list | dict) or hasattr(optimizer, "optimizer")
        fix = TO_THE_FIELD if with_more else "Return an Optimizer."
        raise TaskError(f"Task.optimizer(model) returned {type(optimizer).__name__}. {fix}")
    if isinstance(optimizer, torch.optim.LBFGS):
        raise TaskError("Task.optimizer(model) is L-BFGS, which takes several gradients a step. Use optimizer=adamw.")
    own = set(model.parameters())
    if any(p not in own for group in optimizer.param_groups for p in group["params"]):
        raise TaskError("Task.optimizer(model) holds parameters from outside the model. Make them part of it.")
    # Schedulers leave an initial_lr. So does loading an optimizer's state, but only torch's schedulers wrap its step.
    if "initial_lr" in optimizer.param_groups[0] and ("step" in vars(optimizer) or not optimizer.state):
        raise TaskError(
            "Task.optimizer(model) also builds a learning-rate scheduler, which would never be stepped: the rate would "
            f"stay at {highest(optimizer, 'lr'):g}. {TO_THE_FIELD}"
        )


class Schedule:
    """It follows from the number of updates alone, so a checkpoint need not hold it."""

    def __init__(self, task: Task, optimizer: Optimizer, cell: Cell, steps: int) -> None:
        self.optimizer, self.cell, self.steps = optimizer, cell, steps
        self.scheduler: Any = None
        if task.scheduler and cell.schedule == "constant":
            with blaming_the_task("Task.scheduler(optimizer, steps)"):
                self.scheduler = task.scheduler(optimizer, steps)
            self._check()

    def _check(self) -> None:
        kind = type(self.scheduler).__name__
        try:
            inspect.signature(self.scheduler.step).bind()
        except (AttributeError, TypeError):
            raise TaskError(
                f"Task.scheduler returned {kind}, which has no step() without arguments. Return an LRScheduler that "
                "goes by the number of updates, and not by a metric."
            ) from None
        if getattr(self.scheduler, "optimizer", self.optimizer) is not self.optimizer:
            raise TaskError(f"Task.scheduler built its {kind} on another optimizer. Use the one that it is given.")

    @contextlib.contextmanager
    def update(self, step: int) -> Iterator[None]:
        """Inside, the optimizer has this update's rates. The scheduler moves on even if the step was skipped."""
        rates = [(group, group["lr"]) for group in self.optimizer.param_groups if group["lr"]]
        for group, rate in rates:
            group["lr"] = float(rate) * self._factor(step)
        yield
        for group, rate in rates:  # Many schedulers work out the next rate from the last.
            group["lr"] = rate
        if step < self.steps:
            self.skip(1)

    def skip(self, updates: int) -> None:
        if not self.scheduler:
            return
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
            for _ in range(updates):
                self.scheduler.step()

    def _factor(self, step: int) -> float:
        warmup = self.cell.warmup_steps
        if step <= warmup:
            return step / warmup
        done = (step - 1 - warmup) / (self.steps - warmup)
        return {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[self.cell.schedule]


def ignores_lr(task: Task, model: nn.Module, cell: Cell, steps: int) -> bool:
    """`lr` is set, and the task's scheduler gives the same rates without it, as OneCycleLR(max_lr=0.1) does."""
    if not (cell.lr and task.scheduler and cell.schedule == "constant"):
        return False
    rates = []
    for factor in (1, 2):
        optimizer, _ = build_optimizer(task, model, cell)
        _set(optimizer, "lr", cell.lr * factor)
        schedule = Schedule(task, optimizer, cell, steps)
        schedule.skip(min(steps // 2, MOST_SKIPPED))
        rates.append(highest(optimizer, "lr"))
    return rates[0] == rates[1] > 0
