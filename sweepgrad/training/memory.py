"""A cell's own peak of tensor memory: not that of a probe, an evaluation or an earlier cell in the same rank."""

import contextlib
from collections.abc import Iterator

import torch

from sweepgrad.runtime.batches import tensors
from sweepgrad.runtime.memory import Peak, size_of
from sweepgrad.training.replica import Replica

AT_ONCE = 4  # micro-batches whose allocations the profiler keeps


class MemoryMeter:
    def __init__(self, device: torch.device) -> None:
        """Make it before the model: what the device holds by now belongs to others."""
        self.device, self.peak = device, 0
        self.latest = 0  # of the last update, or 0 if that was not measured
        self.others = torch.cuda.memory_allocated(device) if device.type == "cuda" else 0

    @contextlib.contextmanager
    def update(self, replica: Replica, optimizer: torch.optim.Optimizer, warming_up: bool) -> Iterator[None]:
        """On a GPU, every update is measured. On a CPU it takes the profiler, so only those that are not timed."""
        self.latest, model = 0, replica.objective.model
        if self.device.type == "cuda":
            resident = torch.cuda.memory_allocated(self.device) - self.others
        elif warming_up:
            state = tensors([list(model.parameters()), list(model.buffers()), list(optimizer.state.values())])
            resident = size_of(state) + replica.bucket_bytes
        else:
            yield
            return
        with Peak(self.device) as peak:
            replica.after_backward = lambda done: None if done % AT_ONCE else peak.add_up()
            yield
        replica.after_backward = None
        self.latest = resident + peak.bytes
