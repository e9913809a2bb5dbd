"""What a rank measured. The recorder writes these entries and the diagnosis reads them; neither sees a setting.

A *sketch* is a fixed random linear map of a gradient (or of the weights) to a few numbers. It is the same map in
every process, so sums, means and multiples of gradients can be checked on their sketches alone.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

Sketch = NDArray[np.float64]
T = TypeVar("T")
KINDS: dict[str, type] = {}  # by class name. These names and their fields are part of the folder's format.


def _entry(cls: type[T]) -> type[T]:
    KINDS[cls.__name__] = cls
    return cls


@_entry
@dataclass
class Term:
    """One loss value that a backward passed through."""

    key: str  # the same for the same term in every backward and layout
    count: float  # the units that it averaged or summed over: examples, tokens or class weights
    weight: float  # the weights of all those units, summed, without the loss scale
    even: bool = True  # whether all its units had the same weight
    epsilon: float = 0.0  # of the type that the weight was rounded to
    value: float | None = None  # the mean over its units
    reduction: str = "mean"
    site: str | None = None  # the user's file and line


@_entry
@dataclass
class Piece:
    """A micro-batch of a script: the examples that went into one forward."""

    shape: list[int]  # of the model's first input
    inputs: list[int]  # a hash of each row of that input
    size: int | None = None  # examples, where a DataLoader's batch was matched to it
    epoch: int | None = None
    indices: list[int] | None = None
    labels: list[int] | None = None  # a hash of each example's smallest field, which augmentation leaves alone
    contents: list[int] | None = None  # a hash of each example's fields, all together
    outputs: list[float] | None = None  # a digest of each row of the model's output
    square: bool = False  # the graph holds an examples-by-examples matrix
    random_state: int | None = None  # a hash of the generator's state, if the forward drew from it


@_entry
@dataclass
class Backward:
    """One call of backward()."""

    before: Sketch  # what .grad held
    own: Sketch  # this backward's gradient, before accumulation and all-reduce
    after: Sketch
    scale: float  # the loss scale, which all three still carry
    synced: bool  # DDP all-reduced during it
    inside_no_sync: bool
    terms: list[Term] = field(default_factory=list)
    pieces: list[Piece] = field(default_factory=list)
    loss: float | None = None  # where the backward started, without the loss scale
    site: str | None = None


@_entry
@dataclass
class Clip:
    """One call that clips gradients."""

    before: Sketch
    after: Sketch
    scale: float  # the loss scale that the gradient carried, 1 once unscaled
    threshold: float
    norm: float  # of what was clipped, as the clip saw it
    how: str = "norm"  # norm, value, or bucket: inside a DDP communication hook
    site: str | None = None


@_entry
@dataclass
class Mark:
    """Another call that bears on the gradient. Its place among a Row's events is what matters."""

    what: str  # all_reduce, unscale or clear
    site: str | None = None


@_entry
@dataclass
class Row:
    """One rank's view of one update."""

    step: int
    events: list[Backward | Clip | Mark]
    gradient: Sketch  # what the optimizer got, unscaled
    weights: Sketch  # before the update
    skipped: bool
    lr: list[float]
    epsilon: float  # of the coarsest type that gradients were held or reduced in
    norm: float | None = None  # of `gradient`
    seconds: float | None = None
    site: str | None = None  # of the optimizer's step

    @property
    def backwards(self) -> list[Backward]:
        """Those that produced something; an empty one only completes a sync."""
        return [e for e in self.events if isinstance(e, Backward) and (e.terms or e.own.any())]

    @property
    def clips(self) -> list[Clip]:
        return [e for e in self.events if isinstance(e, Clip)]

    @property
    def syncs_by_hand(self) -> int:
        return sum(isinstance(e, Mark) and e.what == "all_reduce" for e in self.events)

    @property
    def syncs(self) -> int:
        return self.syncs_by_hand + sum(isinstance(e, Backward) and e.synced for e in self.events)


@_entry
@dataclass
class Gap:
    """A distance between two gradients, and the distance that rounding could explain. Both are relative."""

    error: float
    tolerance: float
    tensor: str | None = None  # None for the gradient as a whole

    @property
    def score(self) -> float:
        return self.error / self.tolerance if self.tolerance else (math.inf if self.error else 0.0)


@_entry
@dataclass
class Probe:
    """One trial of a task's update, against its replay at the same weights."""

    row: Row
    precision: str
    own_precision: bool
    threshold: float | None  # the max_norm of this trial; None with clipping off
    whole: Gap
    worst_tensor: Gap
    expected: Sketch
    precision_error: float | None = None  # the replay in this precision against the replay in fp32


@_entry
@dataclass
class State:
    """What a task's forward changes in its own model."""

    names: list[str]
    felt: Gap  # how far that changes the next micro-batch's gradient
    from_the_data: bool  # what it changes depends on the examples
    in_the_weights: bool


@_entry
@dataclass
class Split:
    """Whether a task's objective is the weighted sum of its micro-batches."""

    gap: Gap
    precision: str
    examples: int  # in the batch that was taken apart; fewer than an update's if those did not fit
    whole_update: bool
    weights: list[float]  # that the micro-batches were given
    fitted: list[float] | None  # weights that reproduce the whole batch, if any do
    batch_norms: list[str]  # modules that normalised over the batch
    repeatable: bool  # the whole batch gave one gradient under two seeds
    state: State | None = None
    step: int = 1


@_entry
@dataclass
class Start:
    """What a task's cell began with, to compare with its reference."""

    weights: Sketch
    data: int  # a hash of the first examples
    gradient: Sketch | None  # of the first update, replayed in fp32 with frozen random numbers
    magnitude: float  # the sum of its micro-batches' norms


@_entry
@dataclass
class Batches:
    """Examples per update, counted over ranks, and the learning rates of a task's cell."""

    examples: int  # in the typical update
    trusted: int  # in the reference's typical update
    seen: int
    updates: int
    clipped: int  # updates in which the user's own threshold fired
    skipped: int
    lr: list[float]  # of the first updates
    diverged_at: int | None  # the update since which the loss has not been finite


@_entry
@dataclass
class Evaluation:
    """Metrics before the first update: as the cell reports them, and from one process at the same weights."""

    reported: dict[str, float]
    exact: dict[str, float]


@_entry
@dataclass
class Epoch:
    """One pass of a script over a DataLoader."""

    number: int
    dataset_size: int | None
    shuffles: bool
    varies: bool  # an example may differ from one fetch to the next: workers, or a random draw
    site: str | None = None


@_entry
@dataclass
class Printed:
    """The watched number, as the script printed it."""

    step: int  # updates so far
    value: float
    resolution: float  # one unit of its last printed digit
    weights: Sketch | None
    site: str | None = None


@_entry
@dataclass
class Fact:
    """Something seen once, such as `precision`, `batch_norm` or `unjudged`."""

    name: str
    value: Any = True
    site: str | None = None


class Ledger:
    """The entries of each rank of one run."""

    def __init__(self, ranks: Iterable[Iterable[Any]]) -> None:
        self.ranks = [list(entries) for entries in ranks]

    @property
    def world_size(self) -> int:
        return len(self.ranks)

    def of(self, kind: type[T], rank: int = 0) -> list[T]:
        return [entry for entry in self.ranks[rank] if isinstance(entry, kind)]

    def first(self, kind: type[T]) -> T | None:
        return next(iter(self.of(kind)), None)

    def across(self, kind: type[T]) -> list[tuple[T, ...]]:
        """The n-th entry of every rank, for each n that all ranks reached."""
        return list(zip(*(self.of(kind, rank) for rank in range(self.world_size)), strict=False))

    def facts(self, name: str) -> list[Fact]:
        return [e for entries in self.ranks for e in entries if isinstance(e, Fact) and e.name == name]
