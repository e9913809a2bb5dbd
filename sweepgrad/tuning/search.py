"""What to run next, as a function of what has been measured. It runs nothing itself."""

import math
from dataclasses import dataclass, field

from sweepgrad.report import speed
from sweepgrad.results import CellResult
from sweepgrad.tuning import noise, obstacles
from sweepgrad.tuning.obstacles import Obstacle
from sweepgrad.tuning.space import Layout, Space

KEPT = 0.7  # A brief timing is rough, so a layout is dropped only below this share of the best, after its noise.
LEADERS = 3  # verified at first. Each further round takes as many as all before it.
FEWEST_REPEATS, MOST_REPEATS = 2, 6  # of a finalist's timing
LARGEST_ERROR = 0.9  # relative, that a timing is given the benefit of, so that its best case stays finite
STEPS_DOWN = (2, 8)  # times the accum_steps of a layout that was too large


def is_ahead(cell: CellResult, other: CellResult) -> bool:
    """It is the faster, and the two are not tied."""
    return not speed.is_tied(rate(cell), rate(other), cell.speed_error or 0.0, other.speed_error or 0.0)


def rate(cell: CellResult) -> float:
    """Samples a second. Loading always counts, since more ranks also load faster."""
    return speed.with_loading(cell)


def _is_in_doubt(cell: CellResult, other: CellResult) -> bool:
    """They are tied, and their noise could hide a difference that matters."""
    return not is_ahead(cell, other) and speed.margin(cell.speed_error or 0.0, other.speed_error or 0.0) > speed.TIED


def _at_best(cell: CellResult) -> float:
    """A stall must not cost a layout its place. One slow update adds as much to the mean as to its standard error."""
    return rate(cell) / (1 - min(cell.speed_error or 0.0, LARGEST_ERROR))


@dataclass
class LayoutSearch:
    space: Space
    timed: dict[Layout, CellResult] = field(default_factory=dict)  # briefly, with no verdict
    verified: dict[Layout, CellResult] = field(default_factory=dict)  # in the sweep, with its reference as Layout()
    repeats: dict[Layout, list[CellResult]] = field(default_factory=dict)  # further timings of those that are verified
    contention: dict[str, noise.Contention] = field(default_factory=dict)  # by cell id

    def to_time(self) -> list[Layout]:
        found = (layout for ladder in self.space.ladders for layout in self._next_on(ladder))
        return [] if self.lacks_a_reference else [layout for layout in dict.fromkeys(found) if layout not in self.timed]

    def to_verify(self) -> list[Layout]:
        """Once there is nothing to time. Empty unless another layout may be better, or is needed for a figure."""
        if self.lacks_a_reference:
            return []
        if wanted := self._leaders():
            wanted.append(self.on_one_rank(wanted[0]))
        elif best := self.best():
            wanted = [*self._to_compile(), self.on_one_rank(self.space.uncompiled(best))]
        if wanted and (typed := self.space.typed):  # The user must know if the answer trains otherwise than it.
            wanted.append(typed)
        return [layout for layout in dict.fromkeys(wanted) if layout not in self.verified]

    def to_repeat(self) -> list[tuple[Layout, int]]:
        """Once there is nothing to verify: close leaders, each with the number of its repeat. Empty at the end.

        Runs differ more than a run's own updates show, so it takes a few to know whether the order is in doubt.
        """
        race = {layout: self.timing(layout) for layout in self.standings()[:LEADERS]}
        if not race:
            return []
        first, *others = race
        close = [layout for layout in others if rate(race[layout]) >= KEPT * rate(race[first])]
        in_doubt = [layout for layout in close if _is_in_doubt(race[first], race[layout])]
        for rivals, count in ((close, FEWEST_REPEATS), (in_doubt, MOST_REPEATS)):
            due = [(own, turn) for own in [first, *rivals] for turn in range(len(self.repeats.get(own, [])), count)]
            if rivals and due:
                return due
        return []

    def timing(self, layout: Layout) -> CellResult:
        """A verified layout's cell, with the best estimate of its speed."""
        return noise.typical(self.verified[layout], self.repeats.get(layout, []))

    @property
    def lacks_a_reference(self) -> bool:
        """Every other verdict rests on it, so there is no use in going on."""
        return bool(self.verified) and self.verified[Layout()].verdict != "equivalent" and not self.standings()

    def contenders(self) -> list[Layout]:
        """By their brief timings, the most promising first."""
        bar = self._bar()
        found = [layout for layout in self._viable() if _at_best(self.timed[layout]) >= bar]
        return sorted(found, key=lambda layout: -_at_best(self.timed[layout]))

    def standings(self) -> list[Layout]:
        """The layouts that may be named: equivalent, in the space and within its memory. The fastest first."""
        found = [layout for layout in self.verified if self.space.holds(layout) and not self.obstacle(layout)]
        return sorted(found, key=lambda layout: -rate(self.timing(layout)))

    def best(self, uncompiled: bool = False) -> Layout | None:
        """The simplest of those that are as good as the fastest. Noise is no reason to take a slower one."""
        race = [layout for layout in self.standings() if not (uncompiled and layout.compile)]
        as_good = [layout for layout in race if speed.is_tied(rate(self.timing(race[0])), rate(self.timing(layout)))]
        return min(as_good, key=lambda layout: layout.complexity, default=None)

    def on_one_rank(self, layout: Layout) -> Layout:
        """What its scaling efficiency is measured against: the fastest that one rank runs in its precision."""
        if layout.world_size == 1:
            return layout
        alike = [own for own in self._viable() if own.world_size == 1 and own.amp == layout.amp]
        if alike:
            return max(alike, key=lambda own: rate(self.timed[own]))
        if layout.amp == "fp32" and not layout.compile:
            return Layout()  # The reference runs anyway, and splits its batch as far as it must.
        return Layout(accum_steps=layout.world_size * layout.accum_steps, amp=layout.amp, compile=layout.compile)

    def obstacle(self, layout: Layout) -> Obstacle | None:
        """Why it cannot be the answer however fast it is, as far as is known."""
        cell = self.verified.get(layout) or self.timed.get(layout)
        if cell and (found := obstacles.in_its_run(layout, cell, self.space.memory_limit)):
            return found
        if layout in self.verified:
            return obstacles.in_its_verdict(self.verified[layout])
        return obstacles.in_other_verdicts(layout, self.verified)

    def _leaders(self) -> list[Layout]:
        """Those that may beat what has been verified. The best of each kind comes before the second best of any."""
        known = [self.timed[layout] for layout in self.standings() if layout in self.timed]
        waiting = [layout for layout in self.contenders() if layout not in self.verified]
        if known:
            waiting = [layout for layout in waiting if is_ahead(self.timed[layout], max(known, key=rate))]
        if not waiting:
            return []
        tied = [layout for layout in waiting if not is_ahead(self.timed[waiting[0]], self.timed[layout])]
        firsts = {layout.kind: layout for layout in reversed(waiting)}.values()
        waiting.sort(key=lambda layout: layout not in firsts)
        leaders = [*waiting[: max(LEADERS, len(self.verified))], min(tied, key=lambda layout: layout.complexity)]
        # Accumulating more is seldom faster, and a brief timing that says so may be luck.
        plainest = {own.kind: own for own in sorted(waiting, key=lambda layout: layout.complexity, reverse=True)}
        leaders += [plainest[layout.kind] for layout in leaders]
        # Ranks wait for each other, so a moment's load on any core can halve a brief timing on the most ranks.
        widest = max(self._viable(), key=lambda layout: (layout.world_size, _at_best(self.timed[layout])))
        return leaders if self.verified else [*leaders, widest]

    def _to_compile(self) -> list[Layout]:
        """The winner. If that pays, a close runner-up of another kind too: compiling speeds up only the computing."""
        winner, race = self.best(uncompiled=True), self.standings()
        if not (self.space.tries_compiling and winner):
            return []
        compiled, eager = winner._replace(compile=True), self.timing(winner)
        if compiled not in race or not is_ahead(self.timing(compiled), eager):
            return [compiled]
        others = (layout for layout in race if layout.kind != winner.kind and not layout.compile)
        return [own._replace(compile=True) for own in others if rate(self.timing(own)) >= KEPT * rate(eager)][:1]

    def _viable(self) -> list[Layout]:
        return [layout for layout in self.timed if not self.obstacle(layout)]

    def _bar(self) -> float:
        return KEPT * max((rate(self.timed[layout]) for layout in self._viable()), default=0.0)

    def _next_on(self, ladder: list[Layout]) -> list[Layout]:
        """Finds the largest micro-batch that fits, and then goes on to smaller ones while they are faster."""
        fits: list[Layout] = []
        untried: list[Layout] = []  # after the last that was too large, and before the first that fits
        too_large: Layout | None = None
        for layout in ladder:
            obstacle = self.obstacle(layout)
            if obstacle and obstacle.outcome == "too_large" and not fits:
                too_large, untried = layout, []
            elif obstacle and obstacle.outcome != "rejected":
                ladder = ladder[: ladder.index(layout)]
                break
            elif layout in self.timed:
                fits.append(layout)
            elif not fits:
                untried.append(layout)
        if not fits:
            return self._further_down(untried, too_large)
        # With n times the micro-batch it is at most n times as fast.
        room = _at_best(self.timed[fits[0]]) * fits[0].accum_steps
        if untried := [layout for layout in untried if room / layout.accum_steps >= self._bar()]:
            return [untried[len(untried) // 3], untried[2 * len(untried) // 3]]
        last = fits[-1]
        gains = all(is_ahead(self.timed[last], self.timed[other]) for other in fits[:-1])
        return ladder[ladder.index(last) + 1 :][:1] if gains and last in self.contenders()[:LEADERS] else []

    def _further_down(self, untried: list[Layout], too_large: Layout | None) -> list[Layout]:
        """Each stage starts new jobs, so two sizes are tried at once: half of what was too large, and an eighth."""
        if not (too_large and untried):
            return untried[:1]
        cell = self.timed.get(too_large)
        if (_at_best(cell) if cell and cell.samples_per_second else math.inf) < self._bar():
            return []  # It ran, though over the limit, and was slow even so.
        steps = too_large.accum_steps
        return [next((own for own in untried if own.accum_steps >= n * steps), untried[-1]) for n in STEPS_DOWN]
