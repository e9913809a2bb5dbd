"""Will the learning rates part after the updates that were run? Each scheduler was stepped ahead on its own."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from sweepgrad.diagnosis.against.aspect import apart, side_by_side
from sweepgrad.diagnosis.answers import Aspect, Remark, Side
from sweepgrad.diagnosis.evidence import Course, Evidence
from sweepgrad.ledger import Epoch, Ledger, Role, Seen, Sketch
from sweepgrad.ledger.against import Forecast

NAME = "learning rate later"
WHOLE = 1e-6  # A number of steps that is this little short of a whole one is that.
SAME_RATE = 1e-3  # of the highest. A scheduler that multiplies at each step piles up its rounding.


@dataclass(frozen=True)
class Schedule:
    rates: Sketch  # before its first step, and after each
    updates_in_a_step: float

    def after(self, updates: Sketch) -> Sketch:
        return self.rates[np.floor(updates / self.updates_in_a_step + WHOLE).astype(int)]

    @property
    def rises_again(self) -> bool:
        changes = np.diff(self.rates)
        return bool(((np.cumsum(changes < 0) > 0) & (changes > 0)).any())

    def length(self, may_cycle: bool) -> float:
        """In updates. Unless it `may_cycle`, a run ends where its rate has fallen to zero or begins to rise again, as
        a cosine does past its end.
        """
        changes = np.diff(self.rates)
        has_fallen = np.cumsum(changes < 0) > 0
        ends = np.flatnonzero(has_fallen & ((changes > 0) | (self.rates[1:] == 0)))
        return (ends[0] if len(ends) and not may_cycle else len(changes)) * self.updates_in_a_step


def aspects(evidence: Evidence) -> Iterator[Aspect]:
    """It cannot be known that a script trains that long, or does not set its rate by hand. So none `differs`."""
    courses = side_by_side(evidence)
    runs = [evidence.replays.get(role) for role in (Role.DRAWS, Role.DRAWS_OF_THE_OTHER)]
    if evidence.made_up_for != 1 or any(course.ledger.fact(Seen.ENDED) for course in courses):
        return
    names = [", ".join(one.name for one in run.of(Forecast)) if run else "" for run in runs]
    sites = [next((fact.site for fact in course.ledger.facts(Seen.SCHEDULER)), None) for course in courses]
    own, other = map(_schedule, courses, runs)
    if own is None or other is None:
        if sum("ReduceLROnPlateau" in name for name in names) == 1:
            sides = [Side(name or "no scheduler", site) for name, site in zip(names, sites, strict=True)]
            text = "Only one command has a ReduceLROnPlateau, which had not acted yet. Raise steps to see it act."
            yield Aspect(NAME, sides[0], sides[1], "unknown", doubt=Remark("schedules_may_part", text))
        return
    strides = [one.updates_in_a_step for one in (own, other) if one.updates_in_a_step < math.inf]
    if not strides:  # Neither has a scheduler.
        return
    both_cycle = own.rises_again and other.rises_again
    updates = np.arange(0, min(own.length(both_cycle), other.length(both_cycle)), max(1, *strides))
    rates = own.after(updates), other.after(updates)
    top = max(own.rates.max(), other.rates.max())
    places = np.flatnonzero((abs(rates[0] - rates[1]) > SAME_RATE * top) & (updates >= len(courses[0].updates)))
    if len(places):
        texts, update = apart(rates[0][places[0]], rates[1][places[0]]), round(updates[places[0]]) + 1
        sides = [Side(f"{text} in update {update:,}", site) for text, site in zip(texts, sites, strict=True)]
        text = (
            f"By their schedulers, the learning rates part in update {update:,}, with {texts[0]} here and {texts[1]} "
            "in the other command. They were not run that far. Use the same schedule, or raise steps beyond that."
        )
        yield Aspect(NAME, sides[0], sides[1], "unknown", doubt=Remark("schedules_may_part", text))


def _schedule(course: Course, run: Ledger | None) -> Schedule | None:
    """A scheduler that was not stepped after the first update is taken to be stepped after each epoch."""
    rates = [max(update.rows[0].lr) for update in course.updates if update.rows[0].lr]
    if run is None or not rates:
        return None
    forecasts = run.of(Forecast)
    if not forecasts:
        return Schedule(np.array(rates[:1] * 2), math.inf) if len(set(rates)) == 1 else None
    steps, epoch = course.ledger.fact(Seen.SCHEDULER_STEPS), course.ledger.first(Epoch)
    if len(forecasts) > 1 or forecasts[0].rates is None:
        return None
    every = np.concatenate([rates[:1], forecasts[0].rates])
    if steps:
        return Schedule(every, 1 / steps.value)
    return Schedule(every, math.ceil(epoch.batches / course.window)) if epoch and epoch.batches else None
