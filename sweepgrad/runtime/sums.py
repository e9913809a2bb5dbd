"""A sum over ranks that runs while this rank does other work."""

from collections.abc import Callable

import torch.distributed as dist
from torch import Tensor


def start_sum(own: Tensor) -> Callable[[], Tensor]:
    """Returns a function that waits for the sum, which takes the place of this rank's own numbers."""
    if dist.get_world_size() == 1:
        return lambda: own
    work = dist.all_reduce(own, async_op=True)

    def wait() -> Tensor:
        work.wait()
        return own

    return wait
