"""Sums over ranks. Gloo's ring passes 2 (ranks - 1) messages in a row, however small the tensor; an exchange, one."""

from collections.abc import Callable

import torch.distributed as dist
from torch import Tensor

FEW_RANKS, SMALL_BYTES = 8, 2**17


def worth_an_exchange(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.nbytes <= SMALL_BYTES and dist.get_world_size() <= FEW_RANKS


def start_exchange(own: Tensor) -> tuple[dist.Work, Tensor]:
    """The tensor gets a row from each rank."""
    everyones = own.new_empty(dist.get_world_size(), len(own))
    return dist.all_to_all_single(everyones, own.expand_as(everyones).contiguous(), async_op=True), everyones


def start_sum(own: Tensor) -> Callable[[], Tensor]:
    """Returns a function that waits for the sum, which takes the place of this rank's own numbers."""
    if dist.get_world_size() == 1:
        return lambda: own
    work, everyones = start_exchange(own) if worth_an_exchange(own) else (dist.all_reduce(own, async_op=True), None)

    def wait() -> Tensor:
        work.wait()
        return own if everyones is None else own.copy_(everyones.sum(0))

    return wait
