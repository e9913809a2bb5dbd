"""All that checks and causes may look at. What a task or a script does not have is empty."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from sweepgrad.diagnosis.answers import Remark
from sweepgrad.diagnosis.evidence import windows
from sweepgrad.diagnosis.evidence.compare import Compared
from sweepgrad.diagnosis.evidence.comparison import Comparison
from sweepgrad.diagnosis.evidence.compiled import CompiledStep
from sweepgrad.diagnosis.evidence.loss_weights import Weighed, weigh
from sweepgrad.diagnosis.evidence.parting import Parting
from sweepgrad.diagnosis.evidence.precision import LowPrecision
from sweepgrad.diagnosis.evidence.printed import Watched
from sweepgrad.diagnosis.evidence.resume import Resume
from sweepgrad.diagnosis.evidence.update import Update, real_clips
from sweepgrad.diagnosis.tolerances import KINK_IN_A_TASK
from sweepgrad.ledger import Batches, Evaluation, Gap, Ledger, Role, Seen, Split


@dataclass(frozen=True)
class Course:
    """A script's updates, one after another, beside its twin's."""

    ledger: Ledger
    updates: list[Update]
    twin: Ledger | None
    twin_updates: list[Update]
    shortened: bool = False  # the middle of each epoch was cut out

    @property
    def how_seen(self) -> str:
        """The end of a sentence."""
        return "; seen with the middle of the epoch cut out" if self.shortened else ""

    @cached_property
    def window(self) -> int:
        return windows.usual(self.updates)

    @cached_property
    def weighed(self) -> Weighed:
        return weigh(self.updates, self.twin_updates)

    @cached_property
    def threshold(self) -> float | None:
        """At which the twin clips."""
        clips = (clip for update in self.twin_updates for clip in real_clips(update.rows[0]))
        return next((clip.threshold for clip in clips if clip.scale == 1), None)


@dataclass(frozen=True)
class FirstGradient:
    """A task's own gradient against the reference's. A replay shares the cell's process, so it cannot show this."""

    gap: Gap
    factor: float | None  # if one is a multiple of the other
    update: Update


@dataclass(frozen=True)
class Against:
    """Another command, which is the reference."""

    course: Course  # with its run in the twin's place
    other: Evidence  # on that run by itself
    by_chance: list[int]  # the updates that differ only through their random numbers. `comparisons` leaves them out.


@dataclass(frozen=True)
class Evidence:
    cell: Ledger
    reference: Ledger | None  # its own run. What is compared at the same weights comes from `replays`.
    obstacle: Remark | None = None  # why nothing can be judged
    comparisons: list[Comparison] = field(default_factory=list)  # of the gradient with an independent one
    not_compared: Remark | None = None  # why there are none, if there are none
    moves: Sequence[Compared] = ()  # of the weights, against the reference's from the same weights and gradient
    failed_runs: dict[str, Remark] = field(default_factory=dict)  # by the check that rests on one
    precision: LowPrecision = field(default_factory=LowPrecision)
    pieces: int = 1  # micro-batches in an update, over all ranks
    other_batch: tuple[int, int] | None = None  # examples in an update, and in the reference's, if they differ
    clip_rate: str = ""  # how often the clip fired, as the end of a sentence

    # A script
    courses: list[Course] = field(default_factory=list)  # its main run, and a replay with short epochs if there is one
    replays: dict[str, Ledger] = field(default_factory=dict)
    clipped: list[Comparison] = field(default_factory=list)  # what the optimizer got, where the gradients agreed
    not_finite: Update | None = None  # the first of the exact replay whose gradient is not, while the twin's is
    made_up_for: float = 1.0  # a factor on the gradient that the learning rate takes out again
    parting: Parting = field(default_factory=Parting)  # in the first update whose gradient differs
    own_reference: bool = False
    never_joined: bool = False  # its ranks each trained alone
    data_parallel: bool = False
    state: list[Compared] | None = None  # None if it could not be compared
    watched: list[Watched] = field(default_factory=list)
    against: Against | None = None
    resume: Resume | None = None  # if `resume_with` asks for that check
    optimizer: str | None = None  # in words, if it has several. All else here is then about this one.
    others: list[Evidence] = field(default_factory=list)  # the same for each further optimizer

    # A task
    batches: Batches | None = None
    reference_batches: Batches | None = None
    split: Split | None = None
    evaluation: Evaluation | None = None
    first_gradient: FirstGradient | None = None
    compiled: list[CompiledStep] = field(default_factory=list)

    @property
    def main(self) -> Course | None:
        """A script's main run; None for a task."""
        return self.courses[0] if self.courses else None

    @property
    def twin(self) -> str:
        """What a script is held against, in words."""
        return "the other command" if self.against else "the twin"

    @property
    def runs(self) -> list[Ledger]:
        return [self.cell, *self.replays.values(), *(self.resume.runs.values() if self.resume else ())]

    @property
    def exact(self) -> Ledger | None:
        return self.replays.get(Role.EXACT)

    @cached_property
    def differing(self) -> list[Comparison]:
        return [comparison for comparison in self.comparisons if comparison.outcome == "differs"]

    @cached_property
    def agreeing_steps(self) -> set[int]:
        """The updates whose gradient agreed; none if the first that was compared did not."""
        agreed = self.comparisons and self.comparisons[0].outcome == "agrees"
        return {c.update.step for c in self.comparisons if c.outcome == "agrees"} if agreed else set()

    @cached_property
    def suspects(self) -> list[Comparison]:
        """The comparisons of the first update that differs. A task has one for each trial."""
        return [found for found in self.differing if found.step == self.differing[0].step]

    @cached_property
    def flows(self) -> list[tuple[Update, float | None]]:
        """Updates in which to follow the gradient from backward to step, each with the clip's meant threshold.

        A task's trial counts only if it differs, so that a misplaced clip is no fault where it changes nothing.
        """
        if not self.courses:
            return [(comparison.update, comparison.threshold) for comparison in self.suspects]
        return [(update, course.threshold) for course in self.courses for update in course.updates]

    @property
    def carries_state(self) -> bool:
        """A task's forward changes its model. More forwards then give another, and so do each rank's own examples."""
        state, ranks = self.split.state if self.split else None, self.cell.world_size
        if state is None:
            return False
        felt = state.felt.score > 1
        return (felt and self.pieces > ranks) or (state.from_the_data and ranks > 1 and (felt or state.in_the_weights))

    @property
    def split_fails(self) -> bool:
        """A task's micro-batches do not add up to its whole batch, and neither chance nor a kink is the reason."""
        split = self.split
        if split is None or self.carries_state or not split.repeatable or split.gap.score <= 1:
            return False
        return (
            split.precision == "float64" or split.gap.error >= KINK_IN_A_TASK or bool(split.fitted or split.batch_norms)
        )

    @property
    def diverged_alone(self) -> int | None:
        """The update since which the cell's run has not been finite, if the reference's stayed so."""
        if self.main:
            last, twin = self.main.updates[-1], self.main.twin_updates
            if last.has_finite_weights or not (twin and twin[-1].has_finite_weights):
                return None
            return next(update.step for update in self.main.updates if not update.has_finite_weights) - 1
        own, other = self.batches, self.reference_batches
        return own.diverged_at if own and other and not other.diverged_at else None

    def uses(self, tool: str) -> bool:
        return any(fact.value == tool for fact in self.cell.facts(Seen.USES))

    def site(self, name: Seen) -> str | None:
        """Of the first such fact, in the main run or in a replay."""
        return next((fact.site for run in self.runs for fact in run.facts(name)), None)
