"""Watch a script's DataLoaders: which examples each batch holds, and which pass over the data it belongs to.

A batch is fetched some time before it is used (prefetching, `list(loader)`), and not every batch is for training. So
batches wait here until one turns up as the input of a forward that led to a backward.
"""

import contextlib
import itertools
import weakref
import zlib
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, RandomSampler, SubsetRandomSampler, WeightedRandomSampler
from torch.utils.data.dataloader import _BaseDataLoaderIter

from sweepgrad.ledger import Epoch
from sweepgrad.measure.patching import user_site, wrap
from sweepgrad.runtime import generators, randomness
from sweepgrad.runtime.batches import tensors_within
from sweepgrad.runtime.modes import past_the_modes

Call = Callable[..., Any]
SAMPLED = 256  # elements of a row that go into its hash
PASSES_KEPT = 8
LOOK_AHEAD = 64  # batches


@past_the_modes
def row_hashes(tensor: Tensor) -> list[int]:
    """Zeros and ignored labels are left out, so that a row padded to another length has the same hash."""
    if tensor.is_sparse or tensor.is_nested or tensor.dim() == 0 or tensor.numel() == 0:
        return []
    rows = tensor.detach().reshape(len(tensor), -1)
    rows = rows[:, :: rows.shape[1] // (16 * SAMPLED) * 16 + 1].cpu()
    rows = torch.view_as_real(rows).flatten(1) if rows.is_complex() else rows
    return [zlib.crc32(row[(row != 0) & (row != -100)].tobytes()) for row in rows.float().clone().numpy()]


@past_the_modes
def content_of(tensor: Tensor) -> int:
    flat = tensor.detach().reshape(-1) if not (tensor.is_sparse or tensor.is_nested) else torch.zeros(1)
    return hash((len(flat), *row_hashes(flat[None, :: len(flat) // SAMPLED + 1])))


@dataclass
class Batch:
    epoch: Epoch
    size: int
    indices: list[int] | None
    labels: list[int] | None
    rows: list[int]  # a hash of each example's fields, all together
    contents: set[int]
    lengths: set[int]  # of its fields, along the axis that may be time
    note: Any = None  # what a replay remembers about it

    def may_give(self, shape: Sequence[int]) -> bool:
        """Its examples may lie along the first axis, several rows to each, or along the second, with time first."""
        steps_fit = len(shape) > 2 or any(abs(shape[0] - length) <= 1 for length in self.lengths)
        return shape[0] % self.size == 0 or (self.size in shape[1:2] and steps_fit)


@dataclass
class Pass:
    epoch: Epoch
    loader: DataLoader
    waiting: deque[Batch] = field(default_factory=lambda: deque(maxlen=100_000))
    fetched: int = 0
    claimed: int = 0
    iterator: Callable[[], Any] = lambda: None  # a weak reference


class LoaderHooks(Protocol):
    """A replay's way in."""

    def around_loader(self, current: Pass, beginning: bool) -> contextlib.AbstractContextManager[None]: ...

    def exchange(self, current: Pass, data: Any) -> tuple[Any, Any, int | None]: ...


class Loaders:
    def __init__(self, write: Callable[[Any], None], fetching: Callable[[], None], fetched: Callable[[], None]) -> None:
        self.write, self.fetching, self.fetched = write, fetching, fetched
        self.passes: deque[Pass] = deque(maxlen=PASSES_KEPT)
        self.taken: list[Batch] = []  # in the update in progress
        self.asked_since_claim = self.stepped = False  # since a batch was last taken
        self.hooks: LoaderHooks | None = None
        self._numbers = itertools.count()
        self._made_at: dict[int, str | None] = {}  # by a data set's id, since frameworks build a loader anew
        self.training: Pass | None = None  # that a batch was last taken from
        self._window: list[Batch] = []  # the last that were taken with no step between them
        wrap(DataLoader, "__init__", self._new)
        wrap(DataLoader, "__iter__", self._begin)
        wrap(_BaseDataLoaderIter, "_reset", self._reset)
        wrap(_BaseDataLoaderIter, "_next_index", self._next_index)
        wrap(_BaseDataLoaderIter, "__next__", self._next)

    def _new(self, original: Call, loader: DataLoader, *args: Any, **kwargs: Any) -> None:
        original(loader, *args, **kwargs)
        self._made_at.setdefault(id(loader.dataset), user_site())

    def _around(self, current: Pass | None, beginning: bool) -> contextlib.AbstractContextManager[None]:
        if self.hooks and current:
            return self.hooks.around_loader(current, beginning)
        return contextlib.nullcontext()

    def _begin(self, original: Call, loader: DataLoader) -> Any:
        self.fetching()
        self.fetched()
        indexed = not isinstance(loader.dataset, IterableDataset) and hasattr(loader.dataset, "__len__")
        epoch = Epoch(
            next(self._numbers),
            len(loader.dataset) if indexed else None,  # type: ignore[arg-type]
            _asked_to_shuffle(loader),
            user_site(),
            batches=_length(loader) if indexed else None,
            seeds=list(map(generators.digest, randomness.every_generator())),
            made_at=self._made_at.get(id(loader.dataset)),
        )
        current = Pass(epoch, loader)
        with self._around(current, beginning=True):
            iterator = original(loader)
        if isinstance(iterator, _BaseDataLoaderIter):
            vars(iterator)["_sweepgrad_pass"], current.iterator = current, weakref.ref(iterator)
            if loader.num_workers and epoch.seeds:  # A worker seeds each of them from this one number.
                epoch.seeds = [int(iterator._base_seed)] * len(epoch.seeds)
        self.fetched()
        return iterator

    def _reset(self, original: Call, iterator: Any, *args: Any, **kwargs: Any) -> Any:
        vars(iterator).pop("_sweepgrad_indices", None)  # Persistent workers reuse their iterator.
        return original(iterator, *args, **kwargs)

    def _next_index(self, original: Call, iterator: Any) -> Any:
        index = original(iterator)
        vars(iterator).setdefault("_sweepgrad_indices", deque(maxlen=4096)).append(index)
        return index

    def _next(self, original: Call, iterator: Any) -> Any:
        current: Pass | None = vars(iterator).get("_sweepgrad_pass")
        note = other_size = None
        self.fetching()
        self.asked_since_claim = True
        with self._around(current, beginning=False):
            data = original(iterator)
            if self.hooks and current:
                data, note, other_size = self.hooks.exchange(current, data)
        asked = vars(iterator).get("_sweepgrad_indices")
        index = asked.popleft() if asked else None
        fields = [tensor for tensor in tensors_within(data) if tensor.dim() and not tensor.is_nested]
        indexed = current and current.epoch.dataset_size and getattr(iterator, "_in_order", True)
        indices = _whole_numbers(index) if indexed and isinstance(index, list) and not other_size else None
        if current is not None and (fields or indices or note):
            size = len(indices) if indices else (indexed and other_size) or (len(fields[0]) if fields else 1)
            by_example = sorted((tensor for tensor in fields[:8][::-1] if len(tensor) == size), key=Tensor.numel)
            hashes = [row_hashes(tensor) for tensor in by_example]
            rows = [sum(row) for row in zip(*filter(None, hashes), strict=True)]
            contents = set(map(content_of, fields[:8]))
            labels = hashes[0] if hashes else None
            lengths = {length for tensor in fields[:8] for length in tensor.shape[:2]} - {size}
            current.waiting.append(Batch(current.epoch, size, indices, labels, rows, contents, lengths or {size}, note))
            current.fetched += 1
            if not any(current is known for known in self.passes):
                self.passes.append(current)
        self.fetched()
        return data

    def claim(self, content: int, shape: Sequence[int], guess: bool) -> Batch | None:
        """The batch that holds a model's input. If none does, `guess` allows the training loader's next batch."""
        # An evaluation on the training set may have fetched the same examples, but its iterator is gone.
        newest_first = sorted(self.passes, key=lambda current: (current.iterator() is None, -current.epoch.number))
        for current in filter(None, [self.training, *newest_first]):
            for place, batch in enumerate(itertools.islice(current.waiting, LOOK_AHEAD)):
                if content in batch.contents:
                    return self._take(current, place)
        if again := next((batch for batch in reversed(self._window) if content in batch.contents), None):
            return again
        return self.guess(shape) if guess else None

    def guess(self, shape: Sequence[int] | None = None) -> Batch | None:
        """The training loader's next batch, if an input of this shape can have come from it."""
        newest_first = list(reversed(self.passes))
        same_loader = [p for p in newest_first if self.training and p.loader is self.training.loader][:1]
        likely = next((p for p in same_loader + newest_first if p.waiting), None)
        return self._take(likely, 0) if likely and (shape is None or likely.waiting[0].may_give(shape)) else None

    def _take(self, current: Pass, place: int) -> Batch:
        self.training, batch = current, current.waiting[place]
        del current.waiting[place]
        self._window = [batch] if self.stepped else [*self._window[-LOOK_AHEAD:], batch]
        self.asked_since_claim = self.stepped = False
        if not current.claimed:
            self.write(current.epoch)
        self.taken.append(batch)
        current.claimed += 1
        return batch


def _length(loader: DataLoader) -> int | None:
    try:
        return len(loader)
    except (TypeError, NotImplementedError):
        return None


def _whole_numbers(indices: Any) -> list[int] | None:
    try:
        return [int(index) for index in indices]
    except (TypeError, ValueError, RuntimeError):
        return None


def _asked_to_shuffle(loader: DataLoader) -> bool:
    """Samplers are often wrapped in others, so look a few levels down."""
    level = [loader.sampler, loader.batch_sampler]
    for _ in range(4):
        for sampler in level:
            if isinstance(sampler, RandomSampler | SubsetRandomSampler | WeightedRandomSampler):
                return True
            if getattr(sampler, "shuffle", None) is True:
                return True
        level = [
            getattr(sampler, name, None)
            for sampler in level
            if sampler is not None
            for name in ("sampler", "batch_sampler")
        ]
    return False
