"""Sums over ranks. Gloo's ring passes 2 (ranks - 1) messages in a row, however small the tensor; an exchange, one."""

from collections.abc import Callable

import torch.distributed as dist
from torch import Tensor

FEW_RANKS, SMALL_BYTES = 8, 2**17


def worth_an_exchange(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.nbytes <= SMALL_BYTES and dist.get_world_size() <= FEW_RANKS


def exchange_buffer(own: Tensor) -> Tensor:
    return own.new_empty(2, dist.get_world_size(), len(own))


def start_exchange(own: Tensor, buffer: Tensor) -> tuple[dist.Work, Tensor]:
    """The tensor, which lies in the buffer, gets a row from each rank."""
    sent, everyones = buffer[0], buffer[1]
    return dist.all_to_all_single(everyones, sent.copy_(own), async_op=True), everyones


def start_sum(own: Tensor) -> Callable[[], Tensor]:
    """Returns a function that waits for the sum, which takes the place of this rank's own numbers."""
    if dist.get_world_size() == 1:
        return lambda: own
    if worth_an_exchange(own):
        work, everyones = start_exchange(own, exchange_buffer(own))
    else:
        work, everyones = dist.all_reduce(own, async_op=True), None

    def wait() -> Tensor:
        work.wait()
        return own if everyones is None else own.copy_(everyones.sum(0))

    return wait
