"""A task's model under DistributedDataParallel, made exact for empty micro-batches and unused parameters."""

import contextlib
import inspect
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from sweepgrad.runtime.group import Group
from sweepgrad.runtime.memory import size_of
from sweepgrad.runtime.snapshot import is_dense
from sweepgrad.runtime.terms import Terms
from sweepgrad.training.loader import MicroBatch
from sweepgrad.training.replica import Arrivals, Objective, Replica, Traffic


class Replicated(Replica):
    def __init__(self, objective: Objective, group: Group, arrives_twice: bool) -> None:
        """`arrives_twice`: weights are shared between reentrant checkpoints, which DDP cannot sync as they arrive."""
        super().__init__(objective, group)
        self.arrives_twice, self._syncing = arrives_twice, False

    def _wrap(self) -> None:
        objective, self.bucket_bytes = self.objective, size_of(self.trainable)
        self._arrivals = Arrivals(self.trainable)
        unsent = [name for name, buffer in objective.named_buffers() if not is_dense(buffer)]
        DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(objective, unsent)
        renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel.__init__).parameters
        buffers: dict[str, Any] = {"forward_sync_buffers" if renamed else "broadcast_buffers": False}
        self.ddp = DistributedDataParallel(objective, gradient_as_bucket_view=True, **buffers)
        self.ddp.register_comm_hook(self.traffic, _reduce)
        # DDP lays its buckets out anew after its first sync, which changes the order of sums. With that done now,
        # neither a probe nor a restart can move the moment at which it happens.
        self.sync()
        self.share_buffers()

    def forward(self, micro: MicroBatch, sync: bool) -> Terms:
        self._syncing = sync
        with contextlib.nullcontext() if sync and not self.arrives_twice else self.ddp.no_sync():
            found = self.ddp(micro.batch, self.compiled)
        return self._watched(self._every_term(found, micro.counts), micro.counts)

    def _backward(self, loss: Tensor) -> None:
        arrived = self._arrivals.counts
        arrived.clear()
        loss.backward()
        self.stopwatch.stop()
        self.used.update(arrived)
        if self._syncing and self.arrives_twice:
            self.sync()
        elif self._syncing and len(arrived) < len(self.trainable):
            self._send_zeros([p for index, p in enumerate(self.trainable) if index not in arrived])

    def sync(self) -> None:
        self.ddp(None)
        self._send_zeros(self.trainable)

    def _send_zeros(self, parameters: Sequence[Tensor]) -> None:
        """DDP waits for every parameter. This costs nothing when all are used, unlike find_unused_parameters."""
        (torch.stack([p.sum().real.float() for p in parameters]).sum() * 0).backward()
        self.stopwatch.stop()


def _reduce(traffic: Traffic, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    """DDP's own mean, with each sync counted and this rank's norm taken first."""
    gradient, ranks = bucket.buffer(), dist.get_world_size()
    if bucket.index() == 0:
        traffic.syncs, traffic.norms = traffic.syncs + 1, []
    traffic.norms.append(torch.linalg.vector_norm(gradient).float())
    if traffic.on_bucket:
        traffic.on_bucket(gradient, traffic.norms[-1])
    if ranks == 1:
        unchanged: torch.futures.Future[torch.Tensor] = torch.futures.Future()
        unchanged.set_result(gradient)
        return unchanged
    gradient.div_(ranks)
    if bucket.is_last():  # Earlier buckets travel while the backward computes. From here on it only waits.
        traffic.stopwatch.start("communication")
    return dist.all_reduce(gradient, async_op=True).get_future().then(lambda done: done.value()[0])
