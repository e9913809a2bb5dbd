"""Hand examples from one replay to another, at the place where they enter a DataLoader's collate_fn.

Whatever the data set did to them is then the same in both, and the collate_fn still runs on the batch that it gets.
"""

import contextlib
import itertools
import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch.utils.data import DataLoader
from torch.utils.data._utils import fetch

from sweepgrad.audit.observers.loaders import Pass
from sweepgrad.audit.replay.holding import Holding
from sweepgrad.audit.replay.tape import Fetched, pack
from sweepgrad.ledger import Seen
from sweepgrad.measure.patching import wrap
from sweepgrad.runtime import collating, generators, randomness

Call = Callable[..., Any]


@dataclass
class _BatchWithExamples:
    """What a fetcher returns in place of its batch. It also makes the journey from a worker."""

    batch: Any
    examples: bytes | None  # None if they cannot be pickled
    draws: list[list[int]]  # as in Seen.DATA_DRAWS
    collate_drew: bool


class ExampleRecorder:
    """The exact replay's side."""

    def __init__(self, holding: Holding, fact: Callable[..., None]) -> None:
        self.holding = holding
        self.fact, self.wanted, self._first = fact, False, True  # A worker inherits `wanted` when it is forked.
        for fetcher in (fetch._MapDatasetFetcher, fetch._IterableDatasetFetcher):
            wrap(fetcher, "fetch", self._fetch)

    def _fetch(self, original: Call, fetcher: Any, index: Any) -> Any:
        if not (self.wanted and fetcher.auto_collation):
            return original(fetcher, index)
        collate, packed, in_collate = fetcher.collate_fn, [], []

        def pack_and_collate(examples: Any) -> Any:
            with contextlib.suppress(pickle.PicklingError, TypeError, AttributeError):
                packed.append(pack(examples))
            state = randomness.state()
            with self.holding.collating() if self.holding.order.holds_collate else contextlib.nullcontext():
                batch = collate(examples)
            in_collate.append(state != randomness.state())
            return batch

        before = list(map(generators.digest, randomness.every_generator()))
        fetcher.collate_fn, self.wanted = pack_and_collate, False  # A data set may hold a loader of its own.
        try:
            batch = original(fetcher, index)
        finally:
            fetcher.collate_fn, self.wanted = collate, True
        after = map(generators.digest, randomness.every_generator())
        changed = [[number, new] for number, (old, new) in enumerate(zip(before, after, strict=True)) if old != new]
        return _BatchWithExamples(batch, next(iter(packed), None), changed, any(in_collate))

    def unwrap(self, data: Any) -> tuple[Any, Fetched | None]:
        if not isinstance(data, _BatchWithExamples):
            return data, None
        if self._first and data.draws:
            self.fact(Seen.DATA_DRAWS, data.draws)
        if data.collate_drew:
            self.fact(Seen.DRAWS, "in collate")
        self._first = False
        with contextlib.suppress(pickle.PicklingError, TypeError, AttributeError):
            return data.batch, Fetched(data.examples, pack(data.batch)) if data.examples else None
        return data.batch, None


class ExampleFeeder:
    """The other replays' side."""

    def __init__(self, holding: Holding) -> None:
        self.holding, self.uses_the_batch = holding, False
        self._random: bool | None = None

    def batch(self, loader: DataLoader, parts: Sequence[Fetched]) -> tuple[Any, int] | None:
        """One batch of all these parts' examples, and their number. None if its random draws cannot be the cell's."""
        lists = [pickle.loads(part.examples) for part in parts]
        if len(parts) == 1:
            return pickle.loads(parts[0].batch), len(lists[0])
        examples = [example for some in lists for example in some]

        def collate(some: list[Any]) -> Any:
            return loader.collate_fn(pickle.loads(pack(some)))  # A copy, as it may change its examples.

        with self.holding.collating():
            whole = collate(examples)
            if self._random is None:
                self.holding.adopt(loader.collate_fn)  # Some make their generator at their first call.
                self._random = collating.is_random(collate, examples)
                self.uses_the_batch = self._random and collating.uses_the_batch(collate, examples)
        ends = itertools.pairwise([0, *itertools.accumulate(map(len, lists))])
        if self._random:  # Its padding stays, and each example gets the draws that it had in the cell.
            batches = [(pickle.loads(part.batch), range(*rows)) for part, rows in zip(parts, ends, strict=True)]
            if not collating.paste(whole, batches):
                return None
        return whole, len(examples)


def destination(current: Pass, step: int, taken: int, batches: Sequence[int]) -> tuple[int, int]:
    """The update that the batch now fetched will go into, and its number within it. Scripts fetch ahead.

    `step` is the update in progress, which has `taken` batches so far. Each update takes as many as `batches` says.
    """
    ahead = taken + len(current.waiting)
    while ahead >= (count := max(1, batches[min(step, len(batches)) - 1])):
        ahead, step = ahead - count, step + 1
    return step, ahead
