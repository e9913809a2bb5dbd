"""Read a whole epoch's indices without fetching them, and cut the middle out of a long epoch so that its end comes."""

import base64
import builtins
import itertools
import types
import zlib
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any

import numpy as np
from torch.utils.data import DataLoader
from torch.utils.data.dataloader import _BaseDataLoaderIter

from sweepgrad.audit.observers.loaders import Pass
from sweepgrad.ledger import Coverage, Replay, Seen
from sweepgrad.measure.patching import users_frames, wrap

Call = Callable[..., Any]
MOST_INDICES = 5_000_000  # of one rank in one epoch
WHOLE_UPDATES = 2  # come before the cut


class Epochs:
    def __init__(self, order: Replay, write: Callable[[Any], None], fact: Callable[..., None]) -> None:
        self.order, self.write, self.fact = order, write, fact
        self.counted = False  # an enumerate() has jumped over the cut
        window = 1 if order.alone else order.window
        self.start, self.cut = WHOLE_UPDATES * window, order.skipped_updates * window
        self.beginning: Pass | None = None  # a pass over the training data that has not yet asked for an index
        self.jumped = 0  # batches that were cut out so far
        self._covered = False
        wrap(_BaseDataLoaderIter, "_next_index", self._next_index)
        if self.cut and order.counts_on:
            builtins.enumerate = _jumping_enumerate(self)  # type: ignore[misc,assignment]
        elif self.cut:
            wrap(DataLoader, "__len__", self._length)

    def _length(self, original: Call, loader: DataLoader) -> int:
        length = original(loader)
        training = isinstance(loader.dataset, Sized) and len(loader.dataset) == self.order.dataset_size
        return length - self.cut if training and length > self.start + self.cut else length

    def _next_index(self, original: Call, iterator: Any) -> Any:
        current, self.beginning = self.beginning, None
        epoch = current and current.epoch
        if epoch and epoch.dataset_size and epoch.batches and (self.cut or not self._covered):
            most = MOST_INDICES // (getattr(iterator._index_sampler, "batch_size", None) or 64)
            batches = list(itertools.islice(iterator._sampler_iter, min(most, 2 * epoch.batches + self.cut)))
            rest = list(itertools.islice(iterator._sampler_iter, 1))  # Some samplers never end.
            if not rest:
                self._cover(batches, epoch.dataset_size)
            batches += rest
            kept = itertools.chain(batches, iterator._sampler_iter)
            iterator._sampler_iter = itertools.chain(
                itertools.islice(kept, self.start), itertools.islice(kept, self.cut, None)
            )
        return original(iterator)

    def _cover(self, batches: list[Any], size: int) -> None:
        self._covered = True
        if batches and all(isinstance(batch, list) and isinstance(batch[0], int | np.integer) for batch in batches):
            indices, seen = np.concatenate(batches), np.zeros(size, bool)
            seen[indices % size] = True
            bitmap = base64.b64encode(zlib.compress(np.packbits(seen).tobytes())).decode()
            self.write(Coverage(size, len(indices), len(batches[0]), bitmap))

    def fetched(self, current: Pass) -> None:
        if current.fetched == self.start:
            self.jumped += self.cut
        length = current.epoch.batches
        at_the_end = self.order.counts_on and length and current.fetched == length - self.cut - 1
        if length and at_the_end and not self.order.alone and not self.counted and _may_know(length):
            self.fact(Seen.OWN_LENGTH)


def _may_know(length: int) -> bool:
    """The running code asks for some length, or holds this one."""
    frames = list(users_frames())
    values = [value for frame in frames for value in (*frame.f_locals.values(), *frame.f_globals.values())]
    holders = [value for value in values if not isinstance(value, type | types.ModuleType)]
    values += [value for holder in holders for value in getattr(holder, "__dict__", {}).values()]
    asks = any("len" in frame.f_code.co_names for frame in frames)
    return asks or any(type(value) is int and value in (length, length - 1) for value in values)


def _jumping_enumerate(epochs: Epochs) -> type:
    class Enumerate(enumerate[Any]):
        """Counts the batches that were cut out while it waited for its next item."""

        _missed = 0

        def __init__(self, iterable: Iterable[Any], start: int = 0) -> None:
            pass

        def __iter__(self) -> Iterator[tuple[int, Any]]:  # type: ignore[override]
            return self

        def __next__(self) -> tuple[int, Any]:
            before = epochs.jumped
            number, item = super().__next__()
            self._missed += epochs.jumped - before
            epochs.counted |= bool(self._missed)
            return number + self._missed, item

    return Enumerate
