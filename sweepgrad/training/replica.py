"""A task's model on one rank, as the step uses it. ddp.py and fsdp.py are the two kinds."""

import abc
import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from sweepgrad.errors import TaskError
from sweepgrad.measure.weights import Weight
from sweepgrad.runtime import terms
from sweepgrad.runtime.batches import fresh
from sweepgrad.runtime.group import Group
from sweepgrad.runtime.snapshot import is_dense
from sweepgrad.runtime.terms import UNNAMED, Counts, Terms
from sweepgrad.task import Task
from sweepgrad.training.loader import MicroBatch
from sweepgrad.training.stopwatch import Stopwatch


class Objective(nn.Module):
    """DDP and FSDP wrap this, not the model, so a loss gets its own model and may call any part of it."""

    def __init__(self, task: Task, model: nn.Module, device: torch.device) -> None:
        super().__init__()
        self.model, self.task, self.device = model, task, device

    def forward(self, batch: Any, compiled: Task | None = None) -> Terms:
        if batch is None:
            return {}
        return terms.means_of(compiled or self.task, self.model, fresh(batch, self.device), self.device)


class Arrivals:
    """Counts how often each parameter's gradient arrives, at the place where DDP listens for it."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self.counts: Counter[int] = Counter()
        self._nodes = [torch.autograd.graph.get_gradient_edge(p).node for p in parameters]
        for index, node in enumerate(self._nodes):
            node.register_hook(functools.partial(_count, self.counts, index))


def _count(counts: Counter[int], index: int, *_: object) -> None:
    counts[index] += 1


@dataclass
class Traffic:
    """What is noted as an update's gradient is reduced. Hooks hold this, and not the replica, which can so be freed."""

    stopwatch: Stopwatch
    syncs: int = 0
    norms: list[Tensor] = field(default_factory=list)  # of the parts of this rank's own gradient, in the last sync
    on_bucket: Callable[[Tensor, Tensor], None] | None = None


class Replica(abc.ABC):
    """Every rank must make the same calls."""

    bucket_bytes = 0  # that it keeps for gradients between two updates

    def __init__(self, objective: Objective, group: Group) -> None:
        self.objective, self.group = objective, group
        self.parameters: list[Tensor] = list(objective.parameters())
        self.trainable: list[Tensor] = []
        self.used: set[int] = set()  # indices into `trainable` that this rank's losses reached in this update
        self.compiled: Task | None = None  # the task with its loss compiled, if the step is to use that
        self.watch_loss: Callable[[str, Tensor, float], None] | None = None
        self.after_backward: Callable[[int], None] | None = None  # gets the update's backwards so far
        self.stopwatch = Stopwatch(group.device)
        self.traffic = Traffic(self.stopwatch)
        self._backwards = 0
        self._names: dict[str, None] = {}  # of the terms so far

    @abc.abstractmethod
    def forward(self, micro: MicroBatch, sync: bool) -> Terms:
        """Each term's mean, or 0 if it has nothing to count. `sync` says whether the backward will."""

    @abc.abstractmethod
    def _backward(self, loss: Tensor) -> None: ...

    @abc.abstractmethod
    def sync(self) -> None:
        """Reduces the gradient that this rank holds now."""

    @abc.abstractmethod
    def _wrap(self) -> None:
        """Gets ready to reduce the gradients of `trainable`."""

    def refresh(self) -> bool:
        """Call it before each update. True if other parameters require a gradient than did, as after unfreezing."""
        trainable = [p for p in self.parameters if p.requires_grad]
        if changed := list(map(id, trainable)) != list(map(id, self.trainable)):
            if not trainable:
                raise TaskError("All of the model's parameters have been frozen. Leave one that requires a gradient.")
            self.trainable = trainable
            self._wrap()
            self.zero_grad()
        return changed

    def begin_update(self) -> None:
        self.used.clear()
        self.stopwatch.reset()
        self._backwards, self.traffic.syncs, self.traffic.norms = 0, 0, []

    def backward(self, loss: Tensor) -> None:
        self._backward(loss)
        self._backwards += 1
        if self.after_backward:
            self.after_backward(self._backwards)

    def zero_grad(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    def holders(self, parameters: list[Tensor]) -> list[Tensor]:
        """The tensors whose .grad is the running sum of these parameters' gradients."""
        return parameters

    def weight(self, parameter: Tensor) -> Weight:
        return Weight(parameter)

    def plain(self, parameter: Tensor) -> Tensor:
        """The tensor that takes its place inside `whole`."""
        return parameter

    def whole(self) -> contextlib.AbstractContextManager[None]:
        """Inside, the model is an ordinary one that a rank may call alone."""
        return contextlib.nullcontext()

    def as_trained(self) -> contextlib.AbstractContextManager[None]:
        """Inside `whole`: for a while, the model is again the one that the step runs."""
        return contextlib.nullcontext()

    def _every_term(self, found: Terms, counts: Counts) -> Terms:
        self._names |= dict.fromkeys(found)
        found = terms.counted(found, counts)
        means = {n: found[n] if n in found else terms.zero(self.group.device) for n in self._names or [UNNAMED]}
        for name, mean in means.items():
            if not mean.requires_grad:  # A constant, as for a batch with no positives.
                means[name] = mean + terms.zero(self.group.device)
        return means

    def _watched(self, means: Terms, counts: Counts) -> Terms:
        for name, mean in means.items():
            if self.watch_loss:
                self.watch_loss(name, mean, terms.for_term(counts, name))
        return means

    def share_buffers(self) -> None:
        """Rank 0's buffers go to all, as under DDP's default, but once an update and not in every forward."""
        if self.group.rank_info.world_size == 1:
            return
        dense = [buffer for buffer in self.objective.buffers() if is_dense(buffer)]
        for dtype in dict.fromkeys(buffer.dtype for buffer in dense):
            buffers = [buffer for buffer in dense if buffer.dtype == dtype]
            flat = torch.cat([buffer.detach().flatten() for buffer in buffers])
            with self.stopwatch("communication"):
                dist.broadcast(flat, 0)
            for buffer, part in zip(buffers, flat.split([buffer.numel() for buffer in buffers]), strict=True):
                buffer.detach().copy_(part.view_as(buffer))
