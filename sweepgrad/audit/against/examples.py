"""Let two scripts make the examples of the same indices, each in its own way and with the same random numbers."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from torch.utils.data import DataLoader
from torch.utils.data._utils.fetch import _MapDatasetFetcher

from sweepgrad.ledger import Seen
from sweepgrad.measure.patching import wrap
from sweepgrad.runtime import collating, randomness

T = TypeVar("T")
Call = Callable[..., Any]


def seed_each_example(fact: Callable[..., None]) -> None:
    """From here on, what is drawn for an example follows from its index, whichever batch it is in."""

    def fetch(original: Call, fetcher: Any, indices: Any) -> Any:
        if not (fetcher.auto_collation and all(hasattr(index, "__index__") for index in indices)):
            return original(fetcher, indices)
        uncollated = _MapDatasetFetcher(fetcher.dataset, True, lambda examples: examples, False)
        with randomness.put_back():
            examples, drew = _seeded("examples", lambda: original(uncollated, indices))
            if drew:
                examples = [_seeded(int(i), lambda i=i: original(uncollated, [i]))[0][0] for i in indices]  # type: ignore[misc]
            batch, collate_drew = _seeded("collate", lambda: fetcher.collate_fn(examples))
            if collate_drew:
                _paste_each_examples_own(batch, indices, lambda index: original(fetcher, [index]))
        if drew or collate_drew:
            fact(Seen.DRAWS, "for each example")
        return batch

    wrap(_MapDatasetFetcher, "fetch", fetch)


def _seeded(seed: int | str, make: Callable[[], T]) -> tuple[T, bool]:
    """With whether it drew a random number."""
    randomness.seed_all("example", seed)
    before = randomness.state()
    return make(), randomness.state() != before


def _paste_each_examples_own(batch: Any, indices: Sequence[int], fetch_alone: Callable[[int], Any]) -> None:
    """The batch keeps its padding, and each row gets the draws that it has in a batch of one."""
    try:
        rows = [_seeded(int(index), lambda index=index: fetch_alone(index))[0] for index in indices]  # type: ignore[misc]
    except Exception:  # It takes no batch of one.
        return
    collating.paste(batch, [(row, range(place, place + 1)) for place, row in enumerate(rows)])


def batch_of(loader: DataLoader, indices: list[int]) -> Any:
    return _MapDatasetFetcher(loader.dataset, True, loader.collate_fn, False).fetch(indices)


def in_turn(ranks: Sequence[Sequence[T]]) -> list[T]:
    """Each rank's first micro-batch, then each one's second, and so on."""
    return [item for turn in itertools.zip_longest(*ranks) for item in turn if item is not None]


def divided(cells: Sequence[int], own: Sequence[int]) -> list[range]:
    """The rows of the cell's update that each of the other command's micro-batches gets. Both list their sizes.

    Empty if an update of another size does not divide evenly, since uneven parts could themselves change the gradient.
    """
    total = sum(cells)
    if len(own) == len(cells):
        own = cells
    elif sum(own) != total:
        own = [total // len(own)] * len(own) if own and total % len(own) == 0 else []
    return [range(*ends) for ends in itertools.pairwise([0, *itertools.accumulate(own)])]
