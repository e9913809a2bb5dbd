"""What the replays write when a script is held against another command. docs/ports-and-resumes.md has the method."""

from dataclasses import dataclass, field
from typing import Literal

from sweepgrad.ledger.entries import Sketch, entry

# A replay holds each random number at a typical value, which hides what a script does with the others. So in every
# second update, both commands get the next of these quantiles in its place.
# The far ends, where a loss may be 0/0, come last.
QUANTILES = (0.25, 0.75, 0.4, 0.6, 0.15, 0.85, 0.08, 0.92, 0.02, 0.98)


def quantile_of(step: int) -> float | None:
    return None if step % 2 else QUANTILES[(step // 2 - 1) % len(QUANTILES)]


@entry
@dataclass
class Listed:
    """A parameter or a buffer, as it was before the first update."""

    name: str
    shape: list[int]
    kind: Literal["trained", "frozen", "buffer"]
    moments: list[float]  # of rank 0's part: the number of values, their sum, and that of their squares
    drawn: bool  # It has other values under other random numbers, and so was neither loaded nor set to a constant.
    site: str | None = None  # at which its module was built
    used: int | None = None  # its place among the parameters that the first loss was computed from, first layer first
    held: int | None = None  # its place among what the optimizers hold
    followed: int | None = None  # its place among the followed optimizer's parameters


@entry
@dataclass
class Pair:
    """Two tensors that stand for each other, by their places in the inventories."""

    own: int  # the cell's
    other: int
    distance: float  # between their first values, relative


@entry
@dataclass
class Inventory:
    """All the tensors of a script's models. That of the other command has the pairs too."""

    tensors: list[Listed]
    pairs: list[Pair] = field(default_factory=list)


@entry
@dataclass
class Field:
    """One of the tensors that reach the other command's model or loss, beside the cell's, in one micro-batch."""

    step: int
    name: str  # such as "input_ids" or "targets"
    equal: list[bool]  # for each example
    own: list[list[float]]  # for each of the cell's examples: its moments, and a number to know it again by
    other: list[list[float]]
    replaced: bool  # All that was not equal was then given the cell's values.
    same_place: bool  # It is the same argument or operand in both scripts.


@entry
@dataclass
class Layer:
    """What went into or came out of a module that has parameters, for the first few examples."""

    tensor: int  # the place of that module's first parameter in the cell's inventory
    is_input: bool
    place: str  # such as "the input of head"
    site: str | None
    shape: list[int]  # of one example
    sketches: list[Sketch]  # of each
    heads: list[Sketch]  # the first few numbers of each, which padding on the right leaves as they are


@entry
@dataclass
class Dropout:
    rate: float
    size: int  # of its mask; 0 inside a fused kernel
    site: str | None


@entry
@dataclass
class Draw:
    """Of random numbers, other than dropout's."""

    distribution: str
    before_the_model: bool
    site: str | None


@entry
@dataclass
class FirstForward:
    """Of rank 0's first micro-batch."""

    layers: list[Layer]
    dropout: list[Dropout]
    draws: list[Draw]


@entry
@dataclass
class Sampled:
    """What a rank's sampler gives when it is read without training."""

    first: list[int]  # the start of an epoch, without its last batch, which may be padded with the first ones
    counts: Sketch  # how often each index came in one or more epochs; of a large data set, every n-th
    is_fixed: bool  # It gave the same order again, in spite of set_epoch.


@entry
@dataclass
class Forecast:
    """The highest learning rate after each further step of the script's scheduler."""

    rates: Sketch | None  # None if that cannot be known, as when it follows a metric
    name: str
