"""A cell's own peak of tensor memory: not that of a probe, an evaluation or an earlier cell in the same rank."""

import contextlib
import itertools
from collections.abc import Iterator

import torch
from torch import nn

from sweepgrad.runtime.batches import tensors


class Meter:
    def __init__(self, device: torch.device) -> None:
        """Make it before the model: what the device holds by now belongs to others."""
        self.device, self.peak = device, 0
        self.others = torch.cuda.memory_allocated(device) if device.type == "cuda" else 0

    @contextlib.contextmanager
    def update(self, model: nn.Module, optimizer: torch.optim.Optimizer, warming_up: bool) -> Iterator[None]:
        """On a GPU, every update is measured. On a CPU it takes the profiler, so only those that are not timed."""
        if self.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(self.device)
            yield
            self.peak = max(self.peak, torch.cuda.max_memory_allocated(self.device) - self.others)
        elif warming_up and not torch.autograd._profiler_enabled():
            state = tensors([list(model.parameters()), list(model.buffers()), list(optimizer.state.values())])
            buckets = [p for p in model.parameters() if p.requires_grad]
            resident = sum(t.numel() * t.element_size() for t in state + buckets)
            with torch.autograd.profiler.profile(profile_memory=True) as profile:
                yield
            assert profile.kineto_results is not None
            events = sorted(
                (e.start_ns(), e.nbytes()) for e in profile.kineto_results.events() if e.name() == "[memory]"
            )
            self.peak = max(self.peak, resident + max(itertools.accumulate(size for _, size in events), default=0))
        else:
            yield
