"""Which examples go into which update, from a data set with an index or from a stream. No layout changes that."""

import itertools
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
from torch.utils.data import IterableDataset

from sweepgrad.errors import TaskError
from sweepgrad.runtime import generators, randomness

T = TypeVar("T")
MOST_COUNTED = 10**6  # examples of a stream that is read only to find its end
COUNTED_AT_ONCE = 256  # between two heartbeats


def is_stream(data: Any) -> bool:
    return isinstance(data, IterableDataset)


def cut(examples: Sequence[T], pieces: int) -> list[list[T]]:
    """As evenly as can be, the larger pieces first."""
    size, larger = divmod(len(examples), pieces)
    ends = [place * size + min(place, larger) for place in range(pieces + 1)]
    return [list(examples[start:end]) for start, end in itertools.pairwise(ends)]


def fetch(data: Any, indices: list[int], *seed: int | str) -> tuple[list[Any], float]:
    """The examples, and the seconds that the data set took for them.

    Examples that are augmented at random get a seed each, so that they are the same in every layout.
    """
    before, started = randomness.state(), time.perf_counter()
    examples = [data[index] for index in indices]
    seconds = time.perf_counter() - started
    if randomness.state() != before:
        examples = []
        for index in indices:
            randomness.seed_all(*seed, index)
            examples.append(data[index])
    return examples, seconds


class StreamPass:
    """One pass over a stream. Its random numbers go on from one `take` to the next, whatever is drawn between them."""

    def __init__(self, data: Any, *seed: int | str) -> None:
        randomness.seed_all(*seed)
        self._examples = iter(data)
        self._keep_states()

    def _keep_states(self) -> None:
        self._states = [(generator, generators.get_state(generator)) for generator in randomness.every_generator()]

    def take(self, count: int) -> list[Any]:
        for generator, state in self._states:
            generators.set_state(generator, state)
        examples = list(itertools.islice(self._examples, count))
        self._keep_states()
        return examples


def length_of(data: Any, seed: int, beat: Callable[[], None], too_long: str) -> int:
    """Of a stream, by reading it."""
    reading, length = StreamPass(data, seed, "length"), 0
    while examples := reading.take(COUNTED_AT_ONCE):
        beat()
        if (length := length + len(examples)) > MOST_COUNTED:
            raise TaskError(too_long)
    return length


class ShuffledSource:
    """Each epoch is a new shuffle, and ends with what is left over."""

    def __init__(self, data: Any, seed: int, batch: int) -> None:
        self.data, self.seed, self.batch = data, seed, batch
        self.length: int | None = len(data)
        self._order = (-1, np.arange(0))

    def pieces(self, step: int, count: int, wanted: slice) -> tuple[list[list[Any]], float]:
        """The `wanted` ones of an update's `count` pieces, and the seconds that it took to read them."""
        epoch, place = divmod(step - 1, -(-len(self.data) // self.batch))
        if self._order[0] != epoch:
            self._order = (epoch, np.random.default_rng([self.seed, epoch]).permutation(len(self.data)))
        chosen = self._order[1][place * self.batch : (place + 1) * self.batch].tolist()
        parts = cut(chosen, count)[wanted]
        examples, seconds = fetch(self.data, [index for part in parts for index in part], self.seed, "train", step)
        read = iter(examples)
        return [list(itertools.islice(read, len(part))) for part in parts], seconds


class StreamSource:
    """Every rank reads all of it, in its own order, and keeps its own pieces. When it ends, it is read again."""

    def __init__(self, data: Any, seed: int, batch: int, beat: Callable[[], None]) -> None:
        self.data, self.seed, self.batch, self.beat = data, seed, batch, beat
        self.length: int | None = None  # known once the first epoch has ended
        self._kept: dict[int, tuple[list[Any], float]] = {}  # Probes look ahead, and a stream cannot go back.
        self._pass: StreamPass | None = None
        self._first_kept, self._step, self._epochs, self._taken = 1, 0, 0, 0

    def pieces(self, step: int, count: int, wanted: slice) -> tuple[list[list[Any]], float]:
        examples, seconds = self.update(step)
        return cut(examples, count)[wanted], seconds

    def update(self, step: int) -> tuple[list[Any], float]:
        while self._step < step:
            self.beat()
            started = time.perf_counter()
            examples = self._next()
            self._step += 1
            if self._step >= self._first_kept:
                self._kept[self._step] = (examples, time.perf_counter() - started)
        return self._kept[step]

    def forget(self, before: int) -> None:
        self._first_kept = before
        self._kept = {step: kept for step, kept in self._kept.items() if step >= before}

    def _next(self) -> list[Any]:
        if self._pass and (examples := self._take(self._pass)):
            return examples
        if callable(getattr(self.data, "set_epoch", None)):
            self.data.set_epoch(self._epochs)
        self._pass = StreamPass(self.data, self.seed, "train", self._epochs)
        self._epochs += 1
        if examples := self._take(self._pass):
            return examples
        if self._epochs == 1:
            raise TaskError("Task.train is empty. Give it at least one example.")
        raise TaskError(
            f"Task.train gave no example in epoch {self._epochs}. Let its __iter__ start again each time that it is "
            "called, or lower steps."
        )

    def _take(self, reading: StreamPass) -> list[Any]:
        examples = reading.take(self.batch)
        self._taken += len(examples)
        if len(examples) < self.batch:
            self._pass, self.length = None, self.length or self._taken
        return examples


def held_out(data: Any, batches: list[list[int]], seed: int) -> Iterator[list[Any]]:
    """The examples of each batch. A stream is read once, and an example is kept only until its last batch."""
    if not is_stream(data):
        yield from (fetch(data, indices, seed, "eval")[0] for indices in batches)
        return
    wanted = Counter(index for indices in batches for index in indices)
    reading, read = StreamPass(data, seed, "eval"), 0
    kept: dict[int, Any] = {}
    for indices in batches:
        while read <= max(indices):
            if not (examples := reading.take(len(indices))):
                raise TaskError("Task.eval gave fewer examples than before. Let its __iter__ give the same each time.")
            kept |= {index: example for index, example in enumerate(examples, read) if wanted[index]}
            read += len(examples)
        yield [kept[index] for index in indices]
        wanted.subtract(indices)
        kept = {index: example for index, example in kept.items() if wanted[index]}
