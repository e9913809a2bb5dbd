"""What a script's replay was told to do, and the entries that only replays write. docs/scripts.md has the method."""

from __future__ import annotations

from dataclasses import dataclass
from enum import StrEnum

from sweepgrad.ledger.entries import Sketch, entry


class Role(StrEnum):
    """Why a script is started again. All but the first are given the first one's weights and examples."""

    EXACT = "exact"  # the cell's layout in fp32
    TWIN = "twin"  # one process, with each update's examples as one batch
    AGAIN = "again"  # the twin once more, one update later and with other seeds: does it repeat?
    STEADY = "steady"  # as AGAIN, but at the same update and seeds: how much of that was rounding?
    PIECE = "piece"  # the twin with one micro-batch: does it compute what a rank does?
    COPIES = "copies"  # the twin with a batch of copies of that micro-batch: does the batch's size alone matter?
    LOW = "low"  # the cell's layout in its own precision
    NUDGED = "nudged"  # the cell's layout in fp32, with weights moved as far as that precision would round them


@entry
@dataclass(frozen=True)
class Replay:
    """The first entry of a replay's ledger."""

    role: str
    steps: int  # updates to run
    compared: list[int]  # updates whose weights and examples are handed on, and whose gradients are compared
    watched_until: int  # up to this update, all examples are handed on and the weights rest, for the watched number
    passes: list[int]  # the numbers of the passes over a DataLoader that fed the model; none if no loader did
    at_the_model: bool  # hand on the tensors that reach the model and the loss, not only the data set's examples
    holds_collate: bool = False  # replace collate_fn's draws by constants too
    ranks: int = 1  # whose examples make up an update
    skipped_updates: int = 0  # cut out of each epoch, so that its end comes soon
    window: int = 1  # the cell's usual number of micro-batches
    dataset_size: int | None = None
    counts_on: bool = False  # after the cut, enumerate() jumps ahead, in place of len(loader) being smaller
    end_in_doubt: bool = False  # with a cut, the last window got no step; but the script may count for itself
    batches: list[int] | None = None  # that one rank takes from its loader for each update
    scales: list[float] | None = None  # the cell's loss scale, for each compared update
    nudge: float = 0.0  # each weight is multiplied by 1 + nudge * U(-0.5, 0.5)
    draw: int = 0  # seeds the nudge
    optimizer: int | None = None  # the one whose updates are followed, if the script steps several
    joined: int = 1  # with several, how many of a rank's micro-batches one of the twin's stands for

    @property
    def name(self) -> str:
        name = f"{self.role}{self.draw}" if self.role == Role.NUDGED else str(self.role)
        return name if self.optimizer is None else f"{name}.{self.optimizer}"

    @property
    def alone(self) -> bool:
        """It runs the twin's command, in one process."""
        return self.role not in (Role.EXACT, Role.LOW, Role.NUDGED)

    @property
    def delay(self) -> int:
        """Its update number n + delay is given what the cell had in update n."""
        return int(self.role == Role.AGAIN)


@entry
@dataclass
class Parameters:
    """A replay's sketches hold `width` numbers for each of these parameters, side by side."""

    names: list[str]
    sizes: list[int]
    width: int
    optimizer: int = 0


@entry
@dataclass
class Fed:
    """This update ran on the weights and examples that the cell had in update `source`."""

    step: int
    source: int
    collate_uses_the_batch: bool = False  # as in Split


@entry
@dataclass
class Begun:
    """The weights before an update's first forward. Its Row has those just before its step."""

    step: int
    weights: Sketch


@entry
@dataclass
class Kept:
    """What the cell's exact replay put aside for the others in one update."""

    step: int
    batches: int  # taken from a DataLoader


@entry
@dataclass
class Held:
    """What a script holds beside its optimizer's parameters: buffers, frozen layers and copies of the model."""

    step: int  # just before this update's optimizer step; 0 is before the first forward
    names: list[str]
    buffers: list[bool]  # and not a weight or a copy of one
    sketches: list[Sketch]
    sharded: bool = False  # some of it is, and was left out


@entry
@dataclass
class Coverage:
    """The indices that a loader's sampler gives in one whole epoch."""

    dataset_size: int
    drawn: int
    batch: int
    bitmap: str  # a bit for each index, compressed, in base 64
