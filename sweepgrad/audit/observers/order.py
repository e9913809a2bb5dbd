"""Read the start of the training set once a run is over, to see whether an index means one example on all ranks."""

import contextlib
import math
import time

from torch.utils.data import DataLoader

from sweepgrad.runtime import randomness
from sweepgrad.runtime.batches import digest, tensors_within

COMMON = 64  # Two random orders of one data set have about this many of the examples that are read in common.
MOST_SECONDS = 2.0


def first_examples(loader: DataLoader, size: int) -> list[int]:
    """A hash of each. One seed for all gives an example the same augmentation wherever it stands."""
    hashes: list[int] = []
    deadline = time.monotonic() + MOST_SECONDS
    with contextlib.suppress(Exception):  # A data set may work only in a worker, or have been closed.
        while len(hashes) < min(size, math.sqrt(COMMON * size)) and time.monotonic() < deadline:
            randomness.seed_all(0)
            hashes.append(digest(tensors_within(loader.collate_fn([loader.dataset[len(hashes)]]))))
    return hashes
