"""Which files the resumed run took for its checkpoint, and at which of the unbroken run's updates it took over."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

from sweepgrad.diagnosis.evidence.resume.pairs import RankPair
from sweepgrad.ledger import Ledger, Role
from sweepgrad.ledger.resumes import Lines, Moment, Opened, Saving, Subject, Written


def is_within(path: str, places: Iterable[str]) -> bool:
    return any(f"{path}/".startswith(f"{place}/") for place in places)


@dataclass(frozen=True)
class Resume:
    runs: Mapping[str, Ledger]  # by role

    @property
    def unbroken(self) -> Ledger | None:
        return self.runs.get(Role.UNBROKEN)

    @property
    def resumed(self) -> Ledger | None:
        return self.runs.get(Role.RESUMED)

    @cached_property
    def saving(self) -> Saving | None:
        return self.unbroken.first(Saving) if self.unbroken else None

    @cached_property
    def opened(self) -> Opened | None:
        return self.resumed.first(Opened) if self.resumed else None

    @cached_property
    def lines(self) -> list[Lines]:
        """Of each rank that got as far as to write them."""
        return (
            [found for own in self.resumed.ranks for found in own if isinstance(found, Lines)] if self.resumed else []
        )

    # The files

    @cached_property
    def written(self) -> list[Written]:
        """After the first update, and by the time at which the files were put aside."""
        return [file for file in self.saving.files if file.moment] if self.saving else []

    @cached_property
    def saved(self) -> list[Written]:
        """Those that are a checkpoint for certain: they hold the weights, or the words name them."""
        named = self.saving.named if self.saving else []
        return [file for file in self.written if file.weights_of is not None or file.path in named]

    @cached_property
    def read(self) -> list[Written]:
        return [file for file in self.written if file.path in self.opened.read] if self.opened else []

    @cached_property
    def never_written(self) -> list[str]:
        """The paths among the words, if the unbroken run wrote none of them."""
        named = self.saving.named if self.saving else []
        return [] if any(is_within(file.path, named) for file in self.written) else named

    @cached_property
    def looked_for(self) -> list[str]:
        """What the resumed run missed, and may be a checkpoint that is written later."""
        if not (self.saving and self.opened):
            return []
        folders = {os.path.dirname(file.path) for file in self.written} - {self.saving.folder}
        suffixes = {os.path.splitext(file.path)[1] for file in self.saved} - {""}
        return [
            path
            for path in self.opened.missed
            if any(is_within(later, [path]) for later in self.saving.later)
            or is_within(path, [*folders, *self.saving.named])
            or os.path.splitext(path)[1] in suffixes
        ]

    @cached_property
    def opened_the_weights(self) -> bool:
        return any(file in self.saved for file in self.read)

    @cached_property
    def got_the_weights(self) -> bool:
        return bool(self.read and self.pairs) and self.pairs[0].agrees(Subject.WEIGHTS)

    @cached_property
    def took_the_checkpoint(self) -> bool:
        """So what it then did wrong is the script's fault, and not that of the words or of a late file."""
        if self.opened_the_weights or self.got_the_weights:
            return True
        if not self.read or self.opened is None or self.opened.older or self.never_written:
            return False
        if self.pairs and self.pairs[0].agrees(Subject.OPTIMIZER):
            return True
        return not self.looked_for and any(file.moment == other.moment for file in self.read for other in self.saved)

    # The updates

    @cached_property
    def pairs(self) -> list[RankPair]:
        """One for each rank. None if either run has no update to compare."""
        start = self._start()
        return [] if start is None else self._pairs(Role.RESUMED, start)

    @cached_property
    def pairs_again(self) -> list[RankPair]:
        """Of the second look."""
        return self._pairs(Role.RESUMED_AGAIN, self.pairs[0].start) if self.pairs else []

    @property
    def step(self) -> int:
        """The unbroken run's first update after the checkpoint."""
        if self.pairs:
            return self.pairs[0].meant[0].step
        moments = self.unbroken.of(Moment) if self.unbroken else []
        return next((moment.step for moment in moments if moment.number >= self._saved_at[0]), 0)

    @cached_property
    def _saved_at(self) -> list[int]:
        """The moments that the files speak for: that of their weights, and that of their writing."""
        files = [file for file in self.read if file in self.saved] or self.read or self.saved or self.written
        written = max((file.moment for file in files), default=0)
        return [max((file.weights_of for file in files if file.weights_of is not None), default=written), written]

    def _pairs(self, role: Role, start: int) -> list[RankPair]:
        if self.unbroken is None or role not in self.runs:
            return []
        pairs = [RankPair(rank, self.unbroken, self.runs[role], start) for rank in range(self.unbroken.world_size)]
        return pairs if all(pair.moments for pair in pairs) else []

    def _start(self) -> int | None:
        """The moment that the resumed run's first is most like. A save in the background is older than its files."""
        moments = self.unbroken.of(Moment) if self.unbroken and self.saving else []
        last = (self.saving.moment or 0) + 1 if self.saving else 0
        pairs = [own[0] for m in moments if 0 < m.number <= last and (own := self._pairs(Role.RESUMED, m.number))]
        likely = [pair for pair in pairs if pair.start in self._saved_at or pair.agrees(Subject.WEIGHTS)]
        best = max(likely, key=lambda pair: (_likeness(pair), -abs(pair.start - self._saved_at[0])), default=None)
        return best.start if best else None


def _likeness(pair: RankPair) -> int:
    (got, meant), (own, other) = pair.moments[0], pair.windows[0]
    same_rate = got.numbers.get(Subject.RATE) == meant.numbers.get(Subject.RATE)
    same_examples = bool(own and other) and own[-1].rows == other[-1].rows
    return 2 * pair.agrees(Subject.WEIGHTS) + pair.agrees(Subject.OPTIMIZER) + same_rate + same_examples
