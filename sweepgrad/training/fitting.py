"""Find the fewest micro-batches in which a reference's update fits in memory."""

import gc
from dataclasses import replace
from typing import Any

from sweepgrad.folder.fit import PHASE, Fit
from sweepgrad.folder.round import Heartbeat
from sweepgrad.folder.store import CellFolder
from sweepgrad.runtime import terms
from sweepgrad.runtime.batches import collate
from sweepgrad.runtime.numerics import out_of_memory
from sweepgrad.training.data import Feed
from sweepgrad.training.loading import build_model
from sweepgrad.training.optimizing import build_optimizer
from sweepgrad.training.replica import Objective
from sweepgrad.training.sources import cut


def find_fewest_pieces(fit: Fit, feed: Feed, folder: CellFolder, heartbeat: Heartbeat) -> None:
    """Doubles them until they fit, then halves the gap. With no luck it settles on one for each example."""
    task, cell, device = feed.task, feed.cell, feed.group.device
    feed.move_on(fit.step)
    (examples,) = feed.pieces(fit.step)
    objective = Objective(task, build_model(task, cell.seed, device), device)
    optimizer, _ = build_optimizer(task, objective.model, cell)

    def train_on(piece: list[Any]) -> None:
        heartbeat.beat()
        batch = collate(task, piece)
        if any((counts := terms.counts_of(task, batch, len(piece))).values()):
            sum(terms.counted(objective(batch), counts).values(), terms.zero(device)).backward()

    def fits(count: int) -> bool:
        try:
            pieces = list(filter(None, cut(examples, count)))
            for update in (pieces[:1], pieces):  # The second has the gradients and the optimizer's state beside it.
                for piece in update:
                    train_on(piece)
                optimizer.step()
            return True
        except Exception as error:
            if not out_of_memory(error):
                raise
        gc.collect()
        feed.group.free_gpu_memory()
        return False

    most = max(len(examples), fit.fails + 1)
    while fit.fails + 1 < (fit.fits or most):
        count = (fit.fails + fit.fits) // 2 if fit.fits else min(2 * fit.fails, most)
        failed = replace(fit, fails=count)
        failed.write(folder)  # It stands if this try gets the process killed.
        heartbeat.announce(phase=PHASE)
        fit = replace(fit, fits=count) if fits(count) else failed
        fit.write(folder)
        heartbeat.announce(phase="setup")
    count = fit.fits or most
    replace(fit, fails=count - 1, fits=count).write(folder)
