"""What one rank does with a round's task cells: join the group, then run them one after another."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
import torch.distributed as dist

from sweepgrad.folder.fit import Fit
from sweepgrad.folder.plan import Entry
from sweepgrad.folder.round import Heartbeat
from sweepgrad.folder.store import Store
from sweepgrad.runtime.group import join
from sweepgrad.runtime.meeting import RankInfo
from sweepgrad.training import record
from sweepgrad.training.cache import RankCache
from sweepgrad.training.fitting import find_fewest_pieces
from sweepgrad.training.parallel import CellSkipped
from sweepgrad.training.run import Run
from sweepgrad.training.sources import is_stream


def run_cells(
    store: Store,
    cells: Sequence[tuple[str, Entry]],
    rank_info: RankInfo,
    heartbeat: Heartbeat,
    checkpoint_every_s: float,
    choose_next: Callable[[], int] | None,
) -> None:
    """The cells share one world size and one `device`. Those that are left get new ranks from the supervisor.

    They run in order, unless rank 0 can ask `choose_next` for the index of the next.
    """

    def crowded() -> bool:
        return store.cell(heartbeat.state["cell"]).crowded_file.exists()

    torch.set_num_threads(rank_info.threads)
    cache, index = None, 0
    while index < len(cells):
        name, entry = cells[index]
        folder = store.cell(name)
        heartbeat.enter(name, folder.log(rank_info.rank))
        cache = cache or RankCache(join(rank_info, heartbeat.round, entry.settings.device, crowded))
        fit = Fit.read(folder) if entry.reference == name else None
        if fit and fit.settled:
            entry = replace(entry, settings=replace(entry.settings, accum_steps=fit.settled))
        feed = cache.prepare(entry, heartbeat.beat)
        if fit and not fit.settled:
            find_fewest_pieces(fit, feed, folder, heartbeat)
            break
        try:
            if skip := feed.too_few_examples(entry.settings):
                raise CellSkipped(*skip)
            if not _train(Run(entry.settings, feed, folder, cache, heartbeat, fit), checkpoint_every_s):
                break
        except CellSkipped as skipped:
            if rank_info.rank == 0:
                folder.finish({"skipped": skipped.skip._asdict()})
            dist.barrier()
        feed.end_workers()
        if is_stream(feed.task.train) or is_stream(feed.task.eval):  # It may count its epochs, anywhere in the process.
            break
        index = int(cache.group.sum([0 if rank_info.rank else choose_next()])[0]) if choose_next else index + 1
    dist.barrier()


def _train(run: Run, checkpoint_every_s: float) -> bool:
    """Nothing may hold the run afterwards: its model must be gone before the next is built."""
    if ended := run.train(checkpoint_every_s):
        record.finish(run)
    return ended
