"""What a script's replay was told to do, and the entries that only replays write. docs/verdicts.md has the method."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import StrEnum

from sweepgrad.ledger.entries import Sketch, entry


class Role(StrEnum):
    """Why a script is started again. All but the first are given the first one's weights and examples."""

    EXACT = "exact"  # the cell's layout in fp32
    TWIN = "twin"  # one process, with each update's examples as one batch
    EXACT_AGAIN = "exact_again"  # These two once more, with nudged weights and other seeds: does a gap repeat?
    TWIN_AGAIN = "twin_again"
    OWN_STEPS = "own_steps"  # the twin with its own gradient and rate: does the cell's rate make up for a factor?
    PIECE = "piece"  # the twin with rank 0's first micro-batch: does it compute what that rank does?
    LAST_PIECE = "last_piece"  # likewise with the last rank's last
    COPIES = "copies"  # the twin with a batch of copies of the first: does the batch's size alone matter?
    SHARE = "share"  # the twin with all of rank 0's examples: does that rank compute what one process would?
    LOW = "low"  # the cell's layout in its own precision
    NUDGED = "nudged"  # the cell's layout in fp32, with weights moved as far as that precision would round them
    FAR_END = "far_end"  # the cell as it is, run on to see whether its ranks end together. It is given nothing.

    # Against another command, which then stands in the twin's place
    OTHER = "other"  # that command as it is, where its own run has not ended yet
    DRAWS = "draws"  # the cell's model, built with other random numbers: which of its first weights are drawn?
    DRAWS_OF_THE_OTHER = "draws_of_the_other"
    OWN_INPUTS = "own_inputs"  # the other command on the cell's indices, if it was then given the cell's inputs too

    # To check a resume, in the cell's layout. They are given nothing. See resumes.py.
    UNBROKEN = "unbroken"
    RESUMED = "resumed"
    RESUMED_AGAIN = "resumed_again"

    @classmethod
    def of_a_resume(cls) -> tuple[Role, ...]:
        return cls.UNBROKEN, cls.RESUMED, cls.RESUMED_AGAIN


@entry
@dataclass(frozen=True)
class Replay:
    """The first entry of a replay's ledger."""

    role: str
    steps: int  # updates to run
    compared: list[int]  # updates whose weights and examples are handed on, and whose gradients are compared
    watched_until: int  # up to this update, all examples are handed on, for the watched number
    passes: list[int]  # the numbers of the passes over a DataLoader that fed the model; none if no loader did
    at_the_model: bool  # hand on the tensors that reach the model and the loss, not only the data set's examples
    holds_collate: bool = False  # replace collate_fn's draws by constants too
    keeps_buffers: bool = False  # in half precision, since the script failed with them in fp32
    ranks: int = 1  # whose examples make up an update
    ranks_differ: bool = False  # in the gradient that their optimizers get, so the twin is given their mean
    by_hand: bool = False  # The script has no optimizer.
    skipped_updates: int = 0  # cut out of each epoch, so that its end comes soon
    window: int = 1  # the cell's usual number of micro-batches
    dataset_size: int | None = None
    counts_on: bool = False  # after the cut, enumerate() jumps ahead, in place of len(loader) being smaller
    end_in_doubt: bool = False  # with a cut, the last window got no step; but the script may count for itself
    error_at_the_end: str | None = None  # what ended the replay with a cut, so that this one has none
    traced: int = 1  # the update whose first forward is followed from module to module
    batches: list[int] | None = None  # that one rank takes from its loader for each update
    scales: list[float] | None = None  # the cell's loss scale, for each compared update
    nudge: float = 0.0  # each weight is multiplied by 1 + nudge * U(-0.5, 0.5)
    draw: int = 0  # seeds the nudge
    optimizer: int | None = None  # the one whose updates are followed, if the script steps several
    joined: int = 1  # with several, how many of a rank's micro-batches one of the twin's stands for

    # Against another command
    against: bool = False
    sizes: list[list[list[int]]] = field(default_factory=list)  # of its micro-batches, for each update and rank
    schedule_ahead: int = 0  # how many steps of its scheduler to work out
    by_index: bool = False  # Its loader is given the cell's indices.
    replaces_inputs: bool = False  # What reaches its model and its loss is given the cell's values.
    used: list[int | None] | None = None  # match its tensors in this order of use, and not in their model's
    keeps_its_gradient: bool = False  # Its optimizer puts the ranks' together, and so is not given the cell's.

    @property
    def name(self) -> str:
        name = f"{self.role}{self.draw}" if self.role == Role.NUDGED else str(self.role)
        return name if self.optimizer is None else f"{name}.{self.optimizer}"

    @property
    def alone(self) -> bool:
        """It runs the reference's command: the twin's, in one process, or the one that the cell is held against."""
        own = (Role.EXACT, Role.EXACT_AGAIN, Role.LOW, Role.NUDGED, Role.DRAWS, Role.FAR_END, *Role.of_a_resume())
        return self.role not in own

    @property
    def again(self) -> bool:
        """It belongs to the second look, which has other seeds."""
        return self.role in (Role.EXACT_AGAIN, Role.TWIN_AGAIN, Role.PIECE, Role.LAST_PIECE, Role.COPIES, Role.SHARE)

    @property
    def consecutive(self) -> int:
        """The updates that are compared from the first on, with none left out. Only so far can the twin's optimizer
        have the cell's state.
        """
        return sum(step == place for place, step in enumerate(self.compared, 1))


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
    """This update ran on the weights and examples that the cell had in it."""

    step: int
    collate_uses_the_batch: bool = False  # as in Split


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

    step: int  # after this update; 0 is before the first forward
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
