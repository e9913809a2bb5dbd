"""What a rank measured. The recorder writes these entries and the diagnosis reads them; neither sees a setting.

A *sketch* is a fixed random linear map of a gradient (or of the weights) to a few numbers. It is the same map in
every process, so sums, means and multiples of gradients can be checked on their sketches alone.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

Sketch = NDArray[np.float64]
T = TypeVar("T")
KINDS: dict[str, type] = {}  # by class name. These names and their fields are part of the folder's format.


def entry(cls: type[T]) -> type[T]:
    KINDS[cls.__name__] = cls
    return cls


@entry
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


@entry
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
    random_state: int | None = None  # a hash of the generator's state, if the forward drew from it
    in_eval_mode: list[str] | None = None  # the outermost modules of the model that were not training


@entry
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
    outline: int | None = None  # a hash of the last operations before the loss, in an update's first backward
    reaches: list[int] | None = None  # the optimizers whose parameters got a gradient, if the script has several
    anothers_site: str | None = None  # of another optimizer's backward that added to it; see evidence/optimizers.py


@entry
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
    summed_later: bool = False  # `norm` is that of this rank's shards, and the clip put the ranks' together


@entry
@dataclass
class Mark:
    """Another call that bears on the gradient. Its place among a Row's events is what matters."""

    what: str  # all_reduce, unscale or clear
    site: str | None = None


@entry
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
    optimizer: int = 0  # its number, in the order in which the script built them
    shards: list[int] | None = None  # the ranks whose rows must be put together with this one; see shards.py
    sharded: bool = False  # they have been
    peers: list[int] | None = None  # those of them that share this rank's batch too; see peers.py
    on_every_peer: Sketch | None = None  # of this rank's shards of the weights that tensor parallelism leaves whole
    settings: list[dict[str, float]] | None = None  # each parameter group's other numbers, such as weight_decay
    by_hand: bool = False  # The script changed the weights itself, and `gradient` is what .grad held before that.

    # In the consecutive updates of a replay: the weights at its first forward, after the step, and at the next forward
    begun: Sketch | None = None
    stepped: Sketch | None = None
    ended: Sketch | None = None
    given_the_gradient: bool = False  # The optimizer stepped with the cell's, in place of `gradient`.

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


@entry
@dataclass
class Gap:
    """A distance between two gradients, and the distance that rounding could explain. Both are relative."""

    error: float
    tolerance: float
    tensor: str | None = None  # None for the gradient as a whole

    @property
    def score(self) -> float:
        return self.error / self.tolerance if self.tolerance else (math.inf if self.error else 0.0)


@entry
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


@entry
@dataclass
class State:
    """What a task's forward changes in its own model."""

    names: list[str]
    felt: Gap  # how far that changes the next micro-batch's gradient
    from_the_data: bool  # what it changes depends on the examples
    in_the_weights: bool


@entry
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
    collate_uses_the_batch: bool = False  # under one seed, an example comes out otherwise among other examples
    term: str | None = None  # if the loss has named ones: each is checked alone


@entry
@dataclass
class Start:
    """What a task's cell began with, to compare with its reference."""

    weights: Sketch
    data: int  # a hash of the first examples
    gradient: Sketch | None  # of the first update, replayed in fp32 with frozen random numbers
    magnitude: float  # the sum of its micro-batches' norms


@entry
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
    evaluated: bool = False  # the task has held-out examples
    stream: int | None = None  # a hash of one example of each update, if they came from a stream


@entry
@dataclass
class Steps:
    """What a task's optimizer makes of made-up weights and gradients, which are the same in every layout."""

    names: list[str]
    sizes: list[int]
    weights: Sketch  # of each parameter, side by side: before the first step
    moves: list[Sketch]  # likewise, in each step
    epsilon: float  # of the weights' type
    draws: bool  # random numbers
    sharded: bool
    settings: list[list[dict[str, float]]]  # as in a Row, for each update of the run


@entry
@dataclass
class Model:
    """The parameters that a script trains, as one rank holds them. The lists go by `names`."""

    names: list[str]
    shapes: list[list[int]]
    moments: list[list[float]]  # of its first values: their number, their sum, and that of their squares
    reached: list[bool]  # by any backward
    tied: dict[str, str]  # each further name of a parameter, and its first
    frozen: list[str]
    not_stepped: list[str]  # They require a gradient, and no optimizer holds them.
    groups: list[list[int]] = field(default_factory=list)  # each one's optimizer and parameter group, by number
    buffers: dict[str, list[float]] = field(default_factory=dict)  # the moments of each, before the first forward


@entry
@dataclass
class Evaluation:
    """Metrics before the first update: as the cell reports them, and from one process at the same weights."""

    reported: dict[str, float]
    exact: dict[str, float]


@entry
@dataclass
class Epoch:
    """One pass of a script over a DataLoader."""

    number: int
    dataset_size: int | None
    shuffles: bool
    site: str | None = None  # of the loop
    batches: int | None = None  # len(loader)
    seeds: list[int] | None = None  # as the pass began: a hash of the state of each generator that its data set sees
    made_at: str | None = None  # the site at which the loader was built


@entry
@dataclass
class Trace:
    """What went into and came out of each module in an update's first forward, in order."""

    step: int
    places: list[str]  # such as "the input of head"
    sites: list[str | None]
    heads: list[Sketch]  # the first few numbers, which belong to the first example
    sketches: list[Sketch]
    sizes: list[float] = field(default_factory=list)  # the root mean square, which copies of a batch leave as it is


@entry
@dataclass
class Precision:
    """One batch's gradient in low precision against fp32, at the same weights. The lists have a number per name."""

    precision: str
    epsilon: float
    names: list[str]
    norms: list[float]  # of the fp32 gradient
    noise: list[float]  # how far fp32's own rounding moves it
    errors: list[float]  # its distance from the low-precision gradient
    kept: list[float]  # the norm of the low-precision gradient
    floors: list[float] | None = None  # its largest change when the weights are nudged; None if there was no need
    loss_scale: float = 1.0
    traces: list[Trace] = field(default_factory=list)  # in fp32, in low precision, and then with nudged weights


@entry
@dataclass
class Compiled:
    """One batch's gradient from a task's compiled step, against the same step uncompiled. Lists go by `names`."""

    step: int  # whose weights were used
    epsilon: float  # by which they are nudged
    names: list[str]
    norms: list[float]  # of the uncompiled gradient
    errors: list[float]  # its distance from the compiled one
    losses: list[float]  # uncompiled, compiled, and uncompiled under another seed if that was tried
    floors: list[float] | None = None  # its largest change when the weights are nudged; None if there was no need
    chance: list[float] | None = None  # its change under another seed, likewise


@entry
@dataclass
class Movement:
    """Whether weights that are stored in half precision moved."""

    precision: str | None  # None if there are no such weights
    updates: int  # that had a learning rate above zero
    stuck: float  # the share of the weights with a gradient that no update changed
    names: list[str]  # the parameters with the largest such share
    plain: bool  # the optimizer is one of torch's, and so keeps no remainder for later


@entry
@dataclass
class Printed:
    """A watched number, as the script printed or logged it."""

    step: int  # updates so far
    value: float
    resolution: float  # one unit of its last printed digit
    weights: Sketch | None
    site: str | None = None
    name: str = ""  # as in `watch`


@entry
@dataclass
class Fact:
    """Something seen once. `name` is one of facts.Seen."""

    name: str
    value: Any = True
    site: str | None = None
    optimizer: int | None = None  # if it is about one
