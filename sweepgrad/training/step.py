"""One update. Read `step` for the right order: accumulate, sync, unscale, clip, step, clear.

Every other value of `clip`, `sync` and `loss_norm` is a deliberate fault, and holds exactly one.
"""

import functools
from collections.abc import Callable

import torch

from sweepgrad.runtime.numerics import DTYPES
from sweepgrad.runtime.terms import for_term
from sweepgrad.spec.cell import Cell
from sweepgrad.training.clipper import Clipper
from sweepgrad.training.data import GlobalBatch
from sweepgrad.training.figures import Figures, Measured
from sweepgrad.training.replica import Replica

SYNC: dict[str, Callable[[bool], bool]] = {
    "last": lambda last: last,
    "every": lambda last: True,  # right, but slower
    "never": lambda last: False,  # deliberate fault
}

# The weight of a micro-batch's mean loss, or of one of its terms. `share` is its part of the update's count, times the
# world size, because DDP averages over ranks.
WEIGHT: dict[str, Callable[[float, int], float]] = {
    "count": lambda share, accum_steps: share,
    "mean_of_means": lambda share, accum_steps: 1 / accum_steps,  # deliberate fault
    "undivided": lambda share, accum_steps: share * accum_steps,  # deliberate fault
    "divided_twice": lambda share, accum_steps: share / accum_steps,  # deliberate fault
}


def step(
    cell: Cell,
    replica: Replica,
    optimizer: torch.optim.Optimizer,
    scaler: torch.amp.GradScaler,
    update: GlobalBatch,
    signals: int = 0,
) -> tuple[Measured, int]:
    """`signals` is summed over the ranks and returned, in the same all-reduce as the loss."""
    dtype, weight = DTYPES[cell.amp], WEIGHT[cell.loss_norm]
    clip = Clipper(cell, replica, optimizer, scaler.get_scale())
    figures = Figures(replica, signals)

    for i, micro in enumerate(update.micro_batches):
        last = i == len(update.micro_batches) - 1
        sync = SYNC[cell.sync](last)
        clip_first = last and cell.clip == "before_sync"
        with torch.autocast(replica.group.device.type, dtype, enabled=dtype is not None):
            means = replica.forward(micro, sync and not clip_first)
        shares = {name: for_term(update.shares(micro), name) for name in means}
        losses = (mean * weight(shares[name] * cell.world_size, cell.accum_steps) for name, mean in means.items())
        replica.backward(scaler.scale(functools.reduce(torch.add, losses)))
        figures.add_loss(means, shares)
        clip.at("each_micro")  # deliberate fault
        clip.at("each_micro_growing", times=i + 1)  # deliberate fault
        if clip_first:
            clip.at("before_sync")  # deliberate fault
            if sync:
                replica.sync()
    figures.exchange(clip)

    with replica.stopwatch("optimizer"):
        if any(p.grad is not None for p in clip.parameters):  # None only where sync=never left none.
            clip.at("before_unscale", allow_for_scale=False)  # deliberate fault
            scaler.unscale_(optimizer)
            clip.unscaled()
            clip.at("after_sync")
            clip.at("each_shard")  # deliberate fault
            scaler.step(optimizer)
            scaler.update()
        replica.zero_grad()
    return figures.read(clip, scaler)
