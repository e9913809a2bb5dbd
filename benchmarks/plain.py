"""The DDP loop that sweepgrad is measured against: the same update, written the usual way, with no verdict.

Run under torchrun or `sweepgrad audit`, it trains the large model and prints its median update time. With
--views, gradients are views of DDP's buckets, as they are in sweepgrad's step. With --fsdp, each layer is sharded.
"""

import contextlib
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler
from workload import task

DTYPES = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}
LARGE = {"width": 1600, "depth": 4}


def _parallel(model: torch.nn.Sequential) -> Any:
    if "--fsdp" not in sys.argv:
        return torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view="--views" in sys.argv)
    from torch.distributed.fsdp import fully_shard

    for layer in model[::2]:
        fully_shard(layer)
    return fully_shard(model)


def _syncing(model: Any, sync: bool) -> contextlib.AbstractContextManager[None]:
    if "--fsdp" in sys.argv:
        model.set_requires_gradient_sync(sync)
    elif not sync:
        return model.no_sync()
    return contextlib.nullcontext()


def train(
    accum_steps: int, amp: str, sync: str, steps: int, log: Callable[[dict], None] | None = None, **size: int
) -> list[float]:
    """Returns the seconds that each update took. The process group must be there."""
    torch.manual_seed(0)
    own, seconds = task(**size), []
    model = _parallel(own.model())
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    scaler = torch.amp.GradScaler("cpu", enabled=amp == "fp16")
    sampler = DistributedSampler(own.train)
    loader = DataLoader(own.train, 64 // dist.get_world_size() // accum_steps, sampler=sampler)
    batches = (batch for epoch in range(steps) for batch in sampler.set_epoch(epoch) or loader)
    for step in range(1, steps + 1):
        started, total = time.perf_counter(), 0.0
        for micro in range(1, accum_steps + 1):
            with _syncing(model, sync == "every" or micro == accum_steps):
                with torch.autocast("cpu", DTYPES[amp], enabled=amp != "fp32"):
                    loss = own.loss(model, next(batches)) / accum_steps
                scaler.scale(loss).backward()
            total += loss.detach()
        scaler.unscale_(optimizer)
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        seconds.append(time.perf_counter() - started)
        if log:
            log({"step": step, "loss": float(total), "grad_norm": float(norm), "effective_batch": 64})
    return seconds


if __name__ == "__main__":
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    times = train(2, "fp32", "last", int(sys.argv[1]), **(LARGE if sys.argv[2] == "large" else {}))
    if dist.get_rank() == 0:
        print(f"median_seconds={statistics.median(times[2:])} mean_seconds={statistics.fmean(times[2:])}")
    dist.destroy_process_group()
