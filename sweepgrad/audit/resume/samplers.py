"""Read a random sampler to the end of its epoch, once the script has stopped. Training does not get that far."""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from sweepgrad.ledger.resumes import RestOfEpoch

MOST_INDICES = 2**18  # A sample of an epoch this large shows a repeat, and takes about 50 ms.


class Samplers:
    def __init__(self) -> None:
        self._iterators: dict[int, Iterator[Any]] = {}  # by the number of their pass
        self._given: dict[int, list[int]] = defaultdict(list)

    def note(self, epoch: int, iterator: Iterator[Any], batch: Any) -> None:
        self._iterators[epoch] = iterator
        if len(self._given[epoch]) < MOST_INDICES:
            self._given[epoch] += _indices(batch)

    def rest(self, epoch: int) -> RestOfEpoch:
        rest: list[int] = []
        with contextlib.suppress(Exception):  # It is the script's own code, which may need what is gone by now.
            for batch in itertools.islice(self._iterators.pop(epoch), MOST_INDICES):
                rest += _indices(batch)
                if len(rest) >= MOST_INDICES:
                    break
        every = self._given[epoch] + rest
        return RestOfEpoch.of(epoch, len(set(every)) == len(every), rest)


def _indices(batch: Any) -> list[int]:
    with contextlib.suppress(TypeError, ValueError, RuntimeError):
        return [int(index) for index in batch] if isinstance(batch, list) else []
    return []
