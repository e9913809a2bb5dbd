"""What one rank does with a round's task cells: join the group, then run them one after another."""

from collections.abc import Sequence

import torch
import torch.distributed as dist

from sweepgrad.cell import Cell
from sweepgrad.pulse import Pulse
from sweepgrad.store import Entry, Store
from sweepgrad.training.group import Seat, join
from sweepgrad.training.run import Run
from sweepgrad.training.warm import Warm


def run_cells(
    store: Store, cells: Sequence[tuple[str, Entry]], seat: Seat, pulse: Pulse, checkpoint_every_s: float
) -> None:
    """The cells share one world size and one `device`."""
    torch.set_num_threads(seat.threads)
    warm = None
    for name, entry in cells:
        cell, folder = Cell(**entry.settings), store.cell(name)
        pulse.enter(name, folder.log(seat.rank))
        warm = warm or Warm(join(seat, pulse.round, cell.device))
        if not Run(cell, entry.source, folder, warm, pulse).train(checkpoint_every_s):
            break
    dist.barrier()
