"""Load and collate one rank's micro-batches, in the rank itself or in worker processes. The numbers are the same."""

import contextlib
import functools
import os
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import psutil
import torch
from torch.utils.data import DataLoader, Dataset

from sweepgrad.runtime import batches, generators, randomness
from sweepgrad.runtime.batches import collate
from sweepgrad.runtime.meeting import RankInfo
from sweepgrad.runtime.terms import Counts, counts_of
from sweepgrad.spec.cell import Cell
from sweepgrad.task import Task
from sweepgrad.training.sources import ShuffledSource, StreamSource, is_stream


@dataclass(frozen=True)
class MicroBatch:
    """One micro-batch of one rank."""

    batch: Any  # None when it has nothing to count: its mean would be 0 / 0
    counts: Counts


@dataclass(frozen=True)
class Loaded:
    """One rank's part of an update."""

    step: int
    micro_batches: list[MicroBatch]
    examples: int
    seconds: float  # that the data set and collate took
    digest: int | None  # of a stream's last example in the update, whichever rank that goes to


class Loader(Dataset[Loaded]):
    """Indexed by the update. Piece number i goes to rank i % world_size."""

    def __init__(self, task: Task, source: ShuffledSource | StreamSource, cell: Cell, rank_info: RankInfo) -> None:
        self.task, self.source, self.seed, self.pieces = task, source, cell.seed, cell.pieces
        self.own = slice(rank_info.rank, None, rank_info.world_size)

    def __getitem__(self, step: int) -> Loaded:
        pieces, seconds = self.source.pieces(step, self.pieces, self.own)
        micro_batches = []
        for place, examples in zip(range(self.pieces)[self.own], pieces, strict=True):
            batch, counts = None, {}
            if examples:
                randomness.seed_all(self.seed, "collate", step, place)
                started = time.perf_counter()
                batch = collate(self.task, examples)
                seconds += time.perf_counter() - started
                counts = counts_of(self.task, batch, len(examples))
            micro_batches.append(MicroBatch(batch if any(counts.values()) else None, counts))
        digest = self.digest(self.source.update(step)[0][-1]) if isinstance(self.source, StreamSource) else None
        return Loaded(step, micro_batches, sum(map(len, pieces)), seconds, digest)

    def digest(self, example: Any) -> int:
        randomness.seed_all("collate", 0)
        return batches.digest(collate(self.task, [example]))

    def find_generators(self) -> list[Any]:
        """Those that the task holds, which are seeded along with the global ones from now on.

        Some data sets and collators make theirs at their first call.
        """
        if isinstance(self.source, StreamSource):
            randomness.OWN_GENERATORS[:] = generators.held_by(self.task)
        first = self.source.update(1)[0] if isinstance(self.source, StreamSource) else self.task.train
        for data in (first, self.task.eval):
            with contextlib.suppress(Exception):  # What goes wrong here is for the first update to report.
                collate(self.task, [] if is_stream(data) else [data[0]])
        randomness.OWN_GENERATORS[:] = found = generators.held_by(self.task)
        return found


class _InAWorker(Dataset[Loaded]):
    def __init__(self, loader: Loader) -> None:
        self.loader, self.begun = loader, False

    def __getitem__(self, step: int) -> Loaded:
        # A data set that can tell that it is in a worker may give another order there, as Hugging Face's streams do.
        torch.utils.data._utils.worker._worker_info = None
        if isinstance(source := self.loader.source, StreamSource):
            if not self.begun:
                source.beat = lambda: None  # The heartbeat is the rank's.
                self.loader.find_generators()
            source.forget(before=step)
        self.begun = True
        return self.loader[step]


def in_workers(loader: Loader, workers: int, first: int) -> Iterator[Loaded]:
    """Updates from `first` on. The workers end when the iterator is dropped."""
    files = [(file.fd, file.position) for file in psutil.Process().open_files() if file.mode == "r"]
    return iter(
        DataLoader(
            _InAWorker(loader),
            batch_size=None,
            sampler=range(first, sys.maxsize),
            num_workers=workers,
            collate_fn=lambda loaded: loaded,
            multiprocessing_context="fork",
            worker_init_fn=functools.partial(_open_anew, files),
        )
    )


def _open_anew(files: list[tuple[int, int]], worker: int) -> None:
    """Forked processes share their place in an open file. A data set that opens its file at the first example, so that
    each worker has its own, has already been read by the rank.
    """
    for descriptor, position in files:
        with contextlib.suppress(OSError), open(f"/proc/self/fd/{descriptor}", "rb", buffering=0) as own:
            own.seek(position)
            os.dup2(own.fileno(), descriptor)
