"""Read a loader's sampler for whole epochs, which training does not reach, to see how often it picks each example."""

import contextlib
import itertools
import math

import numpy as np
from torch.utils.data import DataLoader

from sweepgrad.ledger.against import Sampled
from sweepgrad.runtime.modes import without_our_modes

LONGEST_EPOCH = 2**20  # indices, which take about half a second
ENOUGH, MOST_EPOCHS = 2**15, 50  # A shorter epoch is read again until it has given this many, or this often.
MOST_COUNTED, FIRST = 4096, 8192


@without_our_modes()
def read(loader: DataLoader, size: int) -> Sampled | None:
    """It uses up the sampler's random numbers, so the script must not go on."""
    epochs: list[np.ndarray] = []
    is_fixed = False
    with contextlib.suppress(Exception):  # It is the script's own code, and need not give whole numbers.
        while sum(map(len, epochs)) < ENOUGH and len(epochs) < MOST_EPOCHS:
            indices = itertools.chain.from_iterable(loader.batch_sampler or ())
            epoch = np.fromiter(itertools.islice(indices, LONGEST_EPOCH), np.int64)
            if epochs and np.array_equal(epoch, epochs[-1]):
                is_fixed = True
                break
            epochs.append(epoch)
            _set_epoch(loader, len(epochs))
    if not (epochs and len(epochs[0])) or any(((epoch < 0) | (epoch >= size)).any() for epoch in epochs):
        return None
    batch = loader.batch_size or getattr(loader.batch_sampler, "batch_size", None) or 1
    counts = np.bincount(np.concatenate(epochs), minlength=size)[:: math.ceil(size / MOST_COUNTED)]
    return Sampled(epochs[0][:-batch][:FIRST].tolist(), counts.astype(float), is_fixed)


def _set_epoch(loader: DataLoader, epoch: int) -> None:
    for owner in (loader, loader.sampler, loader.batch_sampler, getattr(loader.batch_sampler, "sampler", None)):
        if set_epoch := getattr(owner, "set_epoch", None):
            set_epoch(epoch)
