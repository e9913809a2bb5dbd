"""The floor: the same loop in warm ranks forked after the imports, with no logging and no verdict.

With --take-turns, its ranks also get the scheduling policy that sweepgrad gives its own.
"""

import itertools
import sys
import tempfile

import torch
import torch._dynamo
import torch.distributed as dist
from plain import train

from sweepgrad.spec.machine import take_turns


def rank_main(rank: int, world_size: int, folder: str) -> None:
    if "--take-turns" in sys.argv:
        take_turns()
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=world_size)
    for accum_steps, amp, sync in itertools.product((1, 2, 4), ("fp32", "bf16", "fp16"), ("last", "every")):
        train(accum_steps, amp, sync, steps=30)
    dist.destroy_process_group()


if __name__ == "__main__":
    for size in (1, 2, 4):
        with tempfile.TemporaryDirectory() as place:
            torch.multiprocessing.start_processes(rank_main, (size, place), nprocs=size, start_method="fork")
