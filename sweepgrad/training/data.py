"""A cell's updates: this rank's micro-batches, with what all ranks counted in theirs."""

import functools
import pickle
from collections.abc import Callable, Iterator, Sized
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from sweepgrad.errors import TaskError
from sweepgrad.runtime import batches, terms
from sweepgrad.runtime.group import Group
from sweepgrad.runtime.randomness import seed_all
from sweepgrad.runtime.sums import start_sum
from sweepgrad.runtime.terms import UNNAMED, Counts
from sweepgrad.spec.cell import Cell, Skip
from sweepgrad.task import Task
from sweepgrad.training.loader import Loaded, Loader, MicroBatch, in_workers
from sweepgrad.training.sources import MOST_COUNTED, ShuffledSource, StreamSource, is_stream, length_of

CACHE_BYTES = 16 * 2**20  # of collated batches, kept for the next cell with this layout
TENSOR_OVERHEAD = 1024  # bytes that a tensor takes beside its data
SEARCHED = 100  # updates, for one with something to count
MOST_EMPTY = 256  # micro-batches with no example, on one rank in one update
FIRST_EXAMPLES = 8  # that are kept for checks which need only a few


@dataclass(frozen=True)
class GlobalBatch:
    step: int  # from 1
    micro_batches: list[MicroBatch]  # this rank's
    examples: int  # over all ranks
    counts: list[Counts]  # of every micro-batch on every rank
    loading_seconds: float = 0.0  # that it holds a rank up, if its workers are always busy
    digest: int | None = None  # as in Loaded

    @functools.cached_property
    def totals(self) -> Counts:
        return terms.added(self.counts)

    @property
    def count(self) -> float:
        """The largest, if each term has its own."""
        return max(self.totals.values(), default=0.0)

    def shares(self, micro: MicroBatch) -> Counts:
        return terms.shares(micro.counts, self.totals)


class Feed:
    """The updates of one task, seed and layout. One that reads a stream serves one cell."""

    def __init__(self, task: Task, cell: Cell, group: Group, beat: Callable[[], None]) -> None:
        self.task, self.group, self.cell, self.beat = task, group, cell, beat
        data, seed = task.train, cell.seed
        self.source = (
            StreamSource(data, seed, cell.batch, beat) if is_stream(data) else ShuffledSource(data, seed, cell.batch)
        )
        self.loader = Loader(task, self.source, cell, group.rank_info)
        # Each further worker would only read the whole stream again.
        self.workers = min(cell.num_workers, 1) if is_stream(data) else cell.num_workers
        self._from_workers: Iterator[Loaded] | None = None
        self._cache: dict[int, GlobalBatch] = {}
        self._cached_bytes = 0.0
        self._begun: dict[int, Callable[[], GlobalBatch]] = {}
        if is_stream(data) and self.workers:  # Now, since a fork would lose the threads of a pass that has begun.
            self._from_workers = in_workers(self.loader, self.workers, 1)

    def steps(self, cell: Cell) -> int:
        if not cell.epochs:
            return cell.last_update
        too_long = (
            f"Task.train has over {MOST_COUNTED:,} examples, or no end. Give it __len__, or set steps for epochs."
        )
        data = self.task.train
        length = len(data) if isinstance(data, Sized) else length_of(data, cell.seed, self.beat, too_long)
        return cell.epochs * -(-self._mean_over_ranks(length) // cell.batch)

    def _mean_over_ranks(self, number: int) -> int:
        """All ranks must go by one number, even if the task gave each another."""
        return round(self.group.sum([float(number)])[0] / self.group.rank_info.world_size)

    def too_few_examples(self, cell: Cell) -> Skip | None:
        """No update is larger than the data set. A few empty micro-batches do no harm, but each of them takes time."""
        if cell.accum_steps <= MOST_EMPTY:
            return None
        examples = self._mean_over_ranks(self.source.length or cell.batch)
        if cell.accum_steps - examples / cell.world_size <= MOST_EMPTY:
            return None
        return Skip("too_few_examples", f"The task's {examples} examples cannot fill {cell.layout}. Lower accum_steps.")

    def pieces(self, step: int) -> list[list[Any]]:
        """The examples of each of the update's micro-batches that has any, on every rank."""
        return list(filter(None, self.source.pieces(step, self.cell.pieces, slice(None))[0]))

    @functools.cached_property
    def first_examples(self) -> list[Any]:
        """A few, the same in every layout."""
        one_each = min(self.cell.batch, self.source.length or self.cell.batch)
        return [example for piece in self.source.pieces(1, one_each, slice(FIRST_EXAMPLES))[0] for example in piece]

    def spare(self) -> MicroBatch:
        """The first micro-batch with something to count. It is the same on every rank."""
        for examples in (piece for step in range(1, SEARCHED + 1) for piece in self.pieces(step)):
            seed_all(self.cell.seed, "spare")
            batch = batches.collate(self.task, examples)
            if any((counts := terms.counts_of(self.task, batch, len(examples))).values()):
                return MicroBatch(batch, counts)
        raise TaskError(f"Task.count gave 0 for every batch of the first {SEARCHED} updates. Check what it counts.")

    def update(self, step: int) -> GlobalBatch:
        return self._cache.get(step) or (self._begun.pop(step, None) or self._begin(self._load_here(step)))()

    def move_on(self, step: int) -> None:
        """No update before this one will be asked for."""
        if isinstance(self.source, StreamSource):
            _ = self.first_examples
            self.source.forget(before=step)

    def look_ahead(self, step: int) -> None:
        """Starts the all-reduce of a later update's counts, so that it overlaps with the present update.

        To wait for it between two updates would act as a barrier, and hide a slow rank from the timing.
        """
        self.move_on(step)
        if step not in self._cache:
            self._begun = {step: self._begin(self._from_a_worker(step) if self.workers else self.loader[step])}

    def end_workers(self) -> None:
        self._from_workers = None

    def _from_a_worker(self, step: int) -> Loaded:
        self._from_workers = self._from_workers or in_workers(self.loader, self.workers, step)
        try:
            while (loaded := next(self._from_workers)).step < step:
                self.beat()
        except Exception:
            self.loader[step]  # Here, the same error comes with the user's own traceback.
            raise
        return loaded

    def _load_here(self, step: int) -> Loaded:
        loaded = self.loader[step]
        if self.workers and step == 1:  # A DataLoader waits for ever for a batch that cannot be sent.
            try:
                pickle.dumps(loaded)
            except Exception as error:
                raise TaskError(
                    f"With num_workers={self.cell.num_workers} a batch must be pickled, and that failed: {error}. "
                    "Define its class at the top of its module, or set num_workers=0."
                ) from None
        return loaded

    def _begin(self, loaded: Loaded) -> Callable[[], GlobalBatch]:
        counts, size = [0.0] * self.cell.pieces, 0
        counts[self.loader.own] = [micro.counts.get(UNNAMED, 0.0) for micro in loaded.micro_batches]
        named = any(name != UNNAMED for micro in loaded.micro_batches for name in micro.counts)
        for batch in (micro.batch for micro in loaded.micro_batches if micro.batch is not None):
            held = batches.tensors(batch)  # With none, its size cannot be told, and so it is not kept.
            size += sum(t.numel() * t.element_size() + TENSOR_OVERHEAD for t in held) if held else CACHE_BYTES
        own = [*counts, named, loaded.examples, loaded.seconds, size]
        summed = start_sum(torch.tensor(own, dtype=torch.float64))
        return lambda: self._complete(loaded, summed().tolist())

    def _complete(self, loaded: Loaded, sums: list[float]) -> GlobalBatch:
        *plain, named, examples, seconds, size = sums
        ranks, counts = self.group.rank_info.world_size, [{UNNAMED: count} for count in plain]
        if named:
            gathered: list[Any] = [None] * ranks
            dist.all_gather_object(gathered, [micro.counts for micro in loaded.micro_batches])
            counts = [own for of_a_rank in gathered for own in of_a_rank]
        seconds /= ranks * max(1, self.workers)
        update = GlobalBatch(loaded.step, loaded.micro_batches, int(examples), counts, seconds, loaded.digest)
        # Decided from the sum over ranks: all must agree on which updates need no collective next time.
        self._cached_bytes += size / ranks
        if self._cached_bytes <= CACHE_BYTES:
            self._cache[loaded.step] = update
        return update
