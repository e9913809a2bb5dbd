"""One rank of a resumed run beside the same rank of the unbroken one, from the update at which it took over."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from sweepgrad.diagnosis.evidence.compare import Compared, Tensors, compare
from sweepgrad.diagnosis.tolerances import SAME_CHECKPOINT
from sweepgrad.ledger import Ledger, Sketch
from sweepgrad.ledger.resumes import Intake, Moment, Subject


@dataclass(frozen=True)
class RankPair:
    rank: int
    unbroken: Ledger
    resumed: Ledger
    start: int  # the unbroken run's moment that the resumed one's first stands for

    @cached_property
    def own(self) -> list[Moment]:
        return self.resumed.of(Moment, self.rank)

    @cached_property
    def meant(self) -> list[Moment]:
        return [moment for moment in self.unbroken.of(Moment, self.rank) if moment.number >= self.start]

    @cached_property
    def moments(self) -> list[tuple[Moment, Moment]]:
        """The resumed run's, and the unbroken one's."""
        return list(zip(self.own, self.meant, strict=False))

    @cached_property
    def every_intake(self) -> list[Intake]:
        """The unbroken run's, from its first update on."""
        return self.unbroken.of(Intake, self.rank)

    @cached_property
    def windows(self) -> list[tuple[list[Intake], list[Intake]]]:
        """The micro-batches of each of `moments`."""
        own = self.resumed.of(Intake, self.rank)
        found = [
            ([i for i in own if i.moment == got.number], [i for i in self.every_intake if i.moment == meant.number])
            for got, meant in self.moments
        ]
        for first, meant in found[:1]:  # It may begin with trials, whose gradient it clears.
            trials = len(first) - len(meant)
            if meant and trials > 0 and not first[trials].adds_to_a_gradient:
                del first[:trials]
        return found

    def step(self, intake: Intake) -> int:
        """The update that one of the unbroken run's belongs to."""
        known = {moment.number: moment.step for moment in self.unbroken.of(Moment, self.rank)}
        first = self.meant[0]
        return known.get(intake.moment) or 1 + intake.moment * (first.step - 1) // max(1, first.number)

    def at_the_start(self, subject: Subject) -> Compared | None:
        """State that an optimizer lacks is zero, as a new optimizer's is."""
        got, meant = self.moments[0]
        own, other = got.tensors.get(subject, {}), meant.tensors.get(subject, {})
        if subject == Subject.OPTIMIZER:
            own = {name: own.get(name, np.zeros_like(sketch)) for name, sketch in other.items()}
        return side_by_side(meant.step, own, other, [name for name in other if name in own])

    def agrees(self, subject: Subject) -> bool:
        """At the start, in something that there is."""
        found = self.at_the_start(subject)
        return found is not None and not found.out


def side_by_side(
    step: int, got: Mapping[str, Sketch], meant: Mapping[str, Sketch], names: Sequence[str]
) -> Compared | None:
    """None if there are no `names`."""
    if not names:
        return None
    own, other = (np.concatenate([sketches[name] for name in names]) for sketches in (got, meant))
    tensors = tensors_of(names, len(own))
    finite = np.nan_to_num(own, nan=0.0, posinf=0.0, neginf=0.0)
    return compare(step, own, other, tensors, SAME_CHECKPOINT, least_size=tensors.lengths(finite))


def tensors_of(names: Sequence[str], numbers: int) -> Tensors:
    width = numbers // len(names)
    return Tensors(names, [width] * len(names), width)
