"""How much memory some code takes, and how much is left."""

import ctypes
import resource
from collections.abc import Iterable, Iterator
from typing import Any

import psutil
import torch
from torch import Tensor

from sweepgrad.runtime.shards import local
from sweepgrad.spec import machine


def size_of(tensors: Iterable[Tensor]) -> int:
    """Bytes on this rank."""
    return sum(own.numel() * own.element_size() for own in map(local, tensors))


class Peak:
    """Inside `with`, the most bytes of tensors beyond those that were there before. On a CPU it takes the profiler."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.bytes, self._now = device, 0, 0
        self._profile: Any = None
        self._blocks: dict[int, int] = {}  # bytes by address, of what was allocated inside

    def __enter__(self) -> "Peak":
        if self.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(self.device)
            self._now = torch.cuda.memory_allocated(self.device)
        elif not torch.autograd._profiler_enabled():
            self._profile = torch.autograd.profiler.profile(profile_memory=True).__enter__()
            torch.autograd._enable_record_function(False)  # Allocations are all that is wanted.
        return self

    def __exit__(self, *error: object) -> None:
        if self.device.type == "cuda":
            self.bytes = torch.cuda.max_memory_allocated(self.device) - self._now
        elif profile := self._profile:
            self._profile = None
            torch.autograd._enable_record_function(True)
            profile.__exit__(None, None, None)
            for _, address, size in sorted(_allocations(profile.kineto_results.experimental_event_tree())):
                if size > 0:
                    self._blocks[address] = size
                    self._now += size
                    self.bytes = max(self.bytes, self._now)
                else:  # The profiler also reports older blocks, such as garbage that Python happens to collect now.
                    self._now -= self._blocks.pop(address, 0)

    def add_up(self) -> None:
        """Frees the profiler's list of allocations so far."""
        if self._profile:
            self.__exit__()
            self.__enter__()


def _allocations(events: list[Any]) -> Iterator[tuple[int, int, int]]:
    """The time, address and bytes of each. The bytes are negative where a block was freed."""
    for event in events:
        if event.name == "[memory]":
            yield event.start_time_ns, event.extra_fields.ptr, event.extra_fields.alloc_size
        else:
            yield from _allocations(event.children)


def give_back() -> None:
    """glibc keeps what small tensors have freed, and does not use it for a large one."""
    ctypes.CDLL(None).malloc_trim(0)


def room(device: torch.device, ranks: int = 1) -> float:
    """The bytes that each of so many ranks could still get there."""
    if device.type == "cuda":
        kept = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] / ranks + kept
    used, rooms = psutil.Process().memory_info(), [machine.free_memory_if_alone() / ranks]
    for kind, taken in ((resource.RLIMIT_AS, used.vms), (resource.RLIMIT_DATA, used.data)):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            rooms.append(limit - taken)
    return min(rooms)
