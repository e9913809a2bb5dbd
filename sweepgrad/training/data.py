"""Which examples go into which update and micro-batch. Every layout sees the same examples in each update."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from sweepgrad.errors import TaskError
from sweepgrad.runtime import batches, randomness
from sweepgrad.runtime.batches import collate
from sweepgrad.runtime.group import Group
from sweepgrad.spec.cell import Cell, Skip
from sweepgrad.task import Task

CACHE_BYTES = 16 * 2**20  # of collated batches, kept for the next cell with this layout
TENSOR_OVERHEAD = 1024  # bytes that a tensor takes beside its data
MOST_EMPTY = 256  # micro-batches with no example, on one rank in one update


@dataclass(frozen=True)
class MicroBatch:
    """One micro-batch of one rank."""

    batch: Any  # None when it has nothing to count: its mean would be 0 / 0
    count: float


@dataclass(frozen=True)
class GlobalBatch:
    step: int  # from 1
    micro_batches: list[MicroBatch]  # this rank's
    examples: int  # over all ranks
    counts: list[float]  # of every micro-batch on every rank

    @property
    def count(self) -> float:
        return math.fsum(self.counts)


def count_of(task: Task, batch: Any, examples: int) -> float:
    if task.count is None:
        return float(examples)
    value = task.count(batches.fresh(batch, torch.device("cpu")))
    try:
        count = float(value)
    except (TypeError, ValueError, RuntimeError):
        count = math.nan
    if not 0 <= count < math.inf:
        raise TaskError(f"Task.count(batch) returned {str(value)[:80]}. Return one number that is 0 or more.")
    return count


def fetch(data: Any, indices: list[int], *stream: int | str) -> list[Any]:
    """Examples that are augmented at random get a seed each, so that they are the same in every layout."""
    before = randomness.state()
    examples = [data[index] for index in indices]
    if randomness.state() == before:
        return examples
    examples = []
    for index in indices:
        randomness.seed_all(*stream, index)
        examples.append(data[index])
    return examples


class Feed:
    """The updates of one task, seed and layout. Each epoch is a new shuffle, and ends with what is left over."""

    def __init__(self, task: Task, cell: Cell, group: Group) -> None:
        self.task, self.group = task, group
        self.seed, self.batch, self.accum_steps = cell.seed, cell.batch, cell.accum_steps
        self.per_epoch = -(-len(task.train) // self.batch)
        self._order = (-1, np.arange(0))
        self._cache: dict[int, GlobalBatch] = {}
        self._cached_bytes = 0.0
        self._begun: dict[int, Callable[[], GlobalBatch]] = {}

    def too_few_examples(self, cell: Cell) -> Skip | None:
        """No update is larger than the data set. A few empty micro-batches do no harm, but each of them takes time."""
        if cell.accum_steps <= MOST_EMPTY:
            return None
        examples = round(self.group.sum([float(len(self.task.train))])[0] / cell.world_size)  # All ranks must agree.
        if cell.accum_steps - examples / cell.world_size <= MOST_EMPTY:
            return None
        return Skip("too_few_examples", f"The task's {examples} examples cannot fill {cell.layout}. Lower accum_steps.")

    def indices(self, step: int) -> list[list[int]]:
        """The examples of every micro-batch. Number i goes to rank i % world_size."""
        epoch, place = divmod(step - 1, self.per_epoch)
        if self._order[0] != epoch:
            self._order = (epoch, np.random.default_rng([self.seed, epoch]).permutation(len(self.task.train)))
        chosen = self._order[1][place * self.batch : (place + 1) * self.batch]
        return [part.tolist() for part in np.array_split(chosen, self.group.seat.world_size * self.accum_steps)]

    def examples(self, step: int, indices: list[int]) -> list[Any]:
        return fetch(self.task.train, indices, self.seed, "train", step)

    def update(self, step: int) -> GlobalBatch:
        return self._cache.get(step) or (self._begun.pop(step, None) or self._begin(step))()

    def look_ahead(self, step: int) -> None:
        """Starts the all-reduce of a later update's counts, so that it overlaps with the present update.

        To wait for it between two updates would act as a barrier, and hide a slow rank from the timing.
        """
        if step not in self._cache:
            self._begun = {step: self._begin(step)}

    def _begin(self, step: int) -> Callable[[], GlobalBatch]:
        seat, every = self.group.seat, self.indices(step)
        micro_batches, counts, examples, size = [], [0.0] * len(every), 0, 0
        for place in range(seat.rank, len(every), seat.world_size):
            batch = None
            if own := self.examples(step, every[place]):
                randomness.seed_all(self.seed, "collate", step, place)
                batch = collate(self.task, own)
                counts[place] = count_of(self.task, batch, len(own))
            micro_batches.append(MicroBatch(batch if counts[place] else None, counts[place]))
            examples += len(own)
            held = batches.tensors(batch)
            size += sum(t.numel() * t.element_size() + TENSOR_OVERHEAD for t in held)
            if own and not held:  # Its size cannot be told, so it is not kept.
                size += CACHE_BYTES
        summed = self.group.start_sum(torch.tensor([*counts, examples, size], dtype=torch.float64))
        return lambda: self._complete(step, micro_batches, summed().tolist())

    def _complete(self, step: int, micro_batches: list[MicroBatch], sums: list[float]) -> GlobalBatch:
        *counts, examples, size = sums
        update = GlobalBatch(step, micro_batches, int(examples), counts)
        # Decided from the sum over ranks: all must agree on which updates need no collective next time.
        self._cached_bytes += size / self.group.seat.world_size
        if self._cached_bytes <= CACHE_BYTES:
            self._cache[step] = update
        return update
