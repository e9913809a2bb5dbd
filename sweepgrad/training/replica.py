"""A task's model under DistributedDataParallel, made exact for empty micro-batches and unused parameters."""

import contextlib
import functools
import inspect
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from sweepgrad.runtime import terms
from sweepgrad.runtime.batches import fresh
from sweepgrad.runtime.group import Group
from sweepgrad.runtime.snapshot import is_dense
from sweepgrad.runtime.terms import UNNAMED, Terms
from sweepgrad.task import Task
from sweepgrad.training.loader import MicroBatch


class Objective(nn.Module):
    """DDP wraps this, not the model, so a loss gets its own model and may call any part of it."""

    def __init__(self, task: Task, model: nn.Module, device: torch.device) -> None:
        super().__init__()
        self.model, self.task, self.device = model, task, device

    def forward(self, batch: Any) -> Terms:
        return {} if batch is None else terms.means_of(self.task, self.model, fresh(batch, self.device), self.device)


class Arrivals:
    """Counts how often each parameter's gradient arrives, at the place where DDP listens for it."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self.counts: Counter[int] = Counter()
        self._nodes = [torch.autograd.graph.get_gradient_edge(p).node for p in parameters]
        for index, node in enumerate(self._nodes):
            node.register_hook(functools.partial(_count, self.counts, index))


def _count(counts: Counter[int], index: int, *_: object) -> None:
    counts[index] += 1


class Traffic:
    """The communication hook: DDP's own mean, with each sync counted and this rank's norm taken first."""

    def __init__(self, group: Group) -> None:
        self.group = group
        self.syncs = 0
        self.norms: list[Tensor] = []  # of the last sync's buckets
        self.on_bucket: Callable[[Tensor, Tensor], None] | None = None

    def reduce(self, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
        gradient, ranks = bucket.buffer(), self.group.seat.world_size
        if bucket.index() == 0:
            self.syncs, self.norms = self.syncs + 1, []
        self.norms.append(torch.linalg.vector_norm(gradient).float())
        if self.on_bucket:
            self.on_bucket(gradient, self.norms[-1])
        if ranks > 1:
            gradient.div_(ranks)
        work = dist.all_reduce(gradient, async_op=True)
        return work.get_future().then(lambda done: done.value()[0])


class Replica:
    def __init__(self, objective: Objective, group: Group, arrives_twice: bool) -> None:
        """`arrives_twice`: weights are shared between reentrant checkpoints, which DDP cannot sync as they arrive."""
        self.objective, self.group, self.arrives_twice = objective, group, arrives_twice
        self.trainable: list[Tensor] = [p for p in objective.parameters() if p.requires_grad]
        self.used: set[int] = set()  # indices into `trainable` that this rank's losses reached in this update
        self.watch_loss: Callable[[str, Tensor, float], None] | None = None
        self.traffic = Traffic(group)
        self._arrivals = Arrivals(self.trainable)
        self._syncing = False
        self._names: dict[str, None] = {}  # of the terms so far
        unsent = [name for name, buffer in objective.named_buffers() if not is_dense(buffer)]
        DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(objective, unsent)
        renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel.__init__).parameters
        buffers: dict[str, Any] = {"forward_sync_buffers" if renamed else "broadcast_buffers": False}
        self.ddp = DistributedDataParallel(objective, gradient_as_bucket_view=True, **buffers)
        self.ddp.register_comm_hook(self.traffic, Traffic.reduce)
        # DDP lays its buckets out anew after its first sync, which changes the order of sums. With that done now,
        # neither a probe nor a restart can move the moment at which it happens.
        self.sync()
        self.objective.zero_grad()
        self.share_buffers()

    def forward(self, micro: MicroBatch, sync: bool) -> Terms:
        """Each term's mean, or 0 if it has nothing to count. DDP decides here whether the backward will sync."""
        self._syncing = sync
        with contextlib.nullcontext() if sync and not self.arrives_twice else self.ddp.no_sync():
            found = self.ddp(micro.batch)
        self._names |= dict.fromkeys(found)
        found = terms.counted(found, micro.counts)
        means = {n: found[n] if n in found else terms.zero(self.group.device) for n in self._names or [UNNAMED]}
        for name, mean in means.items():
            if not mean.requires_grad:  # A constant, as for a batch with no positives.
                means[name] = mean + terms.zero(self.group.device)
            if self.watch_loss:
                self.watch_loss(name, means[name], terms.for_term(micro.counts, name))
        return means

    def backward(self, loss: Tensor) -> None:
        arrived = self._arrivals.counts
        arrived.clear()
        loss.backward()
        self.used.update(arrived)
        if self._syncing and self.arrives_twice:
            self.sync()
        elif self._syncing and len(arrived) < len(self.trainable):
            _send_zeros([p for index, p in enumerate(self.trainable) if index not in arrived])

    def sync(self) -> None:
        """All-reduce what the parameters hold now."""
        self.ddp(None)
        _send_zeros(self.trainable)

    def share_buffers(self) -> None:
        """Rank 0's buffers go to all, as under DDP's default, but once an update and not in every forward."""
        if self.group.seat.world_size == 1:
            return
        dense = [buffer for buffer in self.objective.buffers() if is_dense(buffer)]
        for dtype in dict.fromkeys(buffer.dtype for buffer in dense):
            buffers = [buffer for buffer in dense if buffer.dtype == dtype]
            flat = torch.cat([buffer.detach().flatten() for buffer in buffers])
            dist.broadcast(flat, 0)
            for buffer, part in zip(buffers, flat.split([buffer.numel() for buffer in buffers]), strict=True):
                buffer.detach().copy_(part.view_as(buffer))


def _send_zeros(parameters: Sequence[Tensor]) -> None:
    """DDP waits for every parameter. This costs nothing when all are used, unlike find_unused_parameters."""
    (torch.stack([p.sum().real.float() for p in parameters]).sum() * 0).backward()
