"""The entries of the runs that check a resume. docs/ports-and-resumes.md has the method."""

from __future__ import annotations

import base64
import zlib
from dataclasses import dataclass, field
from enum import StrEnum

import numpy as np

from sweepgrad.ledger.entries import Sketch, entry


class Subject(StrEnum):
    """What a resume may get wrong, upstream first."""

    LOADING = "loading"
    WEIGHTS = "weights"
    OPTIMIZER = "optimizer"
    SETTINGS = "settings"
    RATE = "rate"
    SCHEDULER = "scheduler"
    SCALE = "scale"
    BUFFERS = "buffers"
    COPIES = "copies"
    EXAMPLES = "examples"
    WINDOW = "window"
    UPDATE = "update"
    LENGTH = "length"


@entry
@dataclass
class Moment:
    """What one rank held as an update began. With several optimizers, each turn of backwards and steps has its own."""

    number: int  # of the moments before it
    tensors: dict[str, dict[str, Sketch]]  # by Subject and name
    numbers: dict[str, dict[str, float]]  # likewise
    step: int = 0  # the update's own number
    skipped: bool = False
    gradient: Sketch = field(default_factory=lambda: np.zeros(0))  # what its optimizers got, side by side
    epsilon: float = 0.0  # as in a Row
    # Copies and outside buffers that are as they first were, or as the weights once were. They are no average.
    idle: list[str] = field(default_factory=list)
    forecasts: dict[str, Sketch] = field(default_factory=dict)  # by scheduler: the rates that its next steps would set


@entry
@dataclass
class Intake:
    """What went into one backward: examples and random numbers. All that is not said otherwise is a hash."""

    moment: int
    rows: int | None  # of the model's first input. None if it was not seen.
    whole: int  # of all its inputs, and all fields of its batch
    size: int  # examples
    random: dict[str, int]  # each generator's state as the script had it, before the forward
    given: dict[str, int]  # likewise, once a resumed run was given the unbroken one's
    drew: dict[str, list[str]]  # the generators that were drawn from, by a value of Drawn
    loss: float | None
    in_eval_mode: bool
    adds_to_a_gradient: bool  # that the backwards before it have left
    site: str | None  # of the loop over the DataLoader, or else of the backward

    # Of the DataLoader's batch, if there was one
    epoch: int | None = None
    dataset_size: int | None = None
    indices: list[int] | None = None  # as they are
    labels: int | None = None  # None if all its examples have the same
    workers: bool = False  # whose draws are not seen


class Drawn(StrEnum):
    """When random numbers were drawn."""

    PICKING = "picking"  # by the DataLoader's sampler, at any time in this pass
    LOADING = "loading"  # by its data set or collate_fn, likewise
    BEFORE = "before"  # by the loop, since the last backward
    MODEL = "model"
    AFTER = "after"  # by the loop, between the forward and the backward


@entry
@dataclass
class RestOfEpoch:
    """What a random sampler would still have given in the pass that the checkpoint fell into."""

    epoch: int
    once: bool  # It gives no index twice in that pass.
    packed: str  # the indices: sorted, as differences, compressed, in base 64

    @classmethod
    def of(cls, epoch: int, once: bool, indices: list[int]) -> RestOfEpoch:
        steps = np.diff(np.unique(np.array(indices, "<i8")), prepend=0)
        return cls(epoch, once, base64.b64encode(zlib.compress(steps.tobytes())).decode())

    def indices(self) -> set[int]:
        return set(np.frombuffer(zlib.decompress(base64.b64decode(self.packed)), "<i8").cumsum().tolist())


@entry
@dataclass
class Written:
    """A file of the unbroken run's, as it was when the files were put aside."""

    path: str
    moment: int  # before whose step it was last written
    modified: int  # in nanoseconds
    weights_of: int | None  # the moment whose weights were found in it


@entry
@dataclass
class Saving:
    """How the unbroken run's search for a checkpoint ended. Rank 0 writes it."""

    moment: int | None  # at which its files were put aside. None if nothing looked like a checkpoint.
    files: list[Written]  # without logs, which only grow
    later: list[str]  # the files that it first wrote after that
    named: list[str]  # the paths among the words
    updates: int  # that it made in all
    following: int  # updates that are to be compared
    saved_first: bool  # It wrote its weights before any update had changed them.
    saved_last: bool  # It wrote them after its last update.
    flags: list[str]  # that may set how often it saves
    folder: str  # the working directory


@entry
@dataclass
class Opened:
    """What a resumed run did with the files."""

    read: list[str]  # of those that the unbroken run wrote
    missed: list[str]  # It looked for them in vain.
    listed: list[str]  # folders
    older: list[str]  # files of the user's that it read, and the unbroken run did not
    hidden: list[str]  # older checkpoints of the user's, which it was not shown
    error: str | None  # that ended it
    raised: bool  # The error is the script's own exception: no stall, no lack of memory and nothing held back.


@entry
@dataclass
class Lines:
    """Where a resumed run took up each Subject. `Subject.LOADING` has the line that first opened the checkpoint."""

    sites: dict[str, str]
    raised_at: str | None = None
