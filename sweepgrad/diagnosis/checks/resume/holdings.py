"""Does the resumed run hold what the unbroken one held: its tensors, and the numbers that steer the optimizer?"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from sweepgrad.diagnosis import wording
from sweepgrad.diagnosis.checks.resume.parts import NotResumed, line_of, on_ranks
from sweepgrad.diagnosis.evidence.compare import Compared, Part
from sweepgrad.diagnosis.evidence.resume import Resume, examples
from sweepgrad.diagnosis.evidence.resume.pairs import RankPair, side_by_side
from sweepgrad.diagnosis.evidence.sketches import length
from sweepgrad.diagnosis.tolerances import NO_SETTING, SAME_SETTING
from sweepgrad.ledger import Gap, Moment
from sweepgrad.ledger.resumes import Subject

Find = Callable[[RankPair, Subject], NotResumed | None]
TITLES = {
    Subject.WEIGHTS: "the weights are",
    Subject.OPTIMIZER: "the optimizer's state is",
    Subject.BUFFERS: "the buffers are",
    Subject.COPIES: "what is kept beside the model, such as an averaged copy, is",
}


def differences(resume: Resume) -> Iterator[NotResumed]:
    finders: dict[Subject, Find] = {
        Subject.WEIGHTS: _weights,
        Subject.OPTIMIZER: _optimizer,
        Subject.SETTINGS: _in_each_update,
        Subject.RATE: _rate,
        Subject.SCHEDULER: _at_the_start,
        Subject.SCALE: _at_the_start,
        Subject.BUFFERS: _beside_the_weights,
        Subject.COPIES: _beside_the_weights,
    }
    for subject, find in finders.items():
        found = {pair.rank: own for pair in resume.pairs if (own := find(pair, subject))}
        if found:
            first = found[min(found)]
            where = "" if find is _beside_the_weights else on_ranks(list(found), resume)
            yield replace(first, text=where + first.text, site=line_of(resume, subject))


def _weights(pair: RankPair, subject: Subject) -> NotResumed | None:
    got, meant = (moment.tensors[subject] for moment in pair.moments[0])
    if len(got) != len(meant):
        names = wording.listed(sorted(got.keys() ^ meant.keys()))
        return NotResumed(subject, f"it has {len(got)} weights, and not {len(meant)}: {names} in one run only")
    found = pair.at_the_start(subject)
    if found is None or not found.out:
        return None
    for earlier in pair.unbroken.of(Moment, pair.rank):
        then = side_by_side(
            0, got, earlier.tensors[subject], [name for name in got if name in earlier.tensors[subject]]
        )
        if then and not then.out:
            when = f"after update {earlier.step - 1}" if earlier.number else "before its first update"
            text = f"the weights are those that the unbroken run had {when}, {wording.share(found.whole.error)} away"
            return NotResumed(subject, text, found.gap)
    return _tensors(subject, found, found.out)


def _optimizer(pair: RankPair, subject: Subject) -> NotResumed | None:
    found = pair.at_the_start(subject)
    if found is None or not found.out:
        return None
    if not found.got.any():
        kinds = wording.listed(list(dict.fromkeys(part.name.partition(" of ")[0] for part in found.parts)))
        return NotResumed(subject, f"the optimizer's state is empty, where the unbroken run has {kinds}", found.gap)
    return _tensors(subject, found, found.out)


def _beside_the_weights(pair: RankPair, subject: Subject) -> NotResumed | None:
    """A tensor that the next update overwrites is no state. Nor is one compared in the middle of a window."""
    found = pair.at_the_start(subject)
    if found is None or examples.left_out(pair):
        return None
    out = [part for part in found.out if part.name not in pair.meant[0].idle]
    if out and len(pair.moments) > 1:
        own, other = (moment.tensors[subject] for moment in pair.moments[1])
        same = {name for name, sketch in other.items() if np.array_equal(own.get(name, ()), sketch)}
        out = [part for part in out if part.name not in same]
    once = {(found.got[part.place].tobytes(), found.expected[part.place].tobytes()): part for part in reversed(out)}
    return _tensors(subject, found, [part for part in out if part in once.values()]) if out else None


def _tensors(subject: Subject, found: Compared, out: list[Part]) -> NotResumed:
    """A single number is given as it is."""
    worst, names = out[0], [part.name for part in out]
    got, meant = found.got[worst.place], found.expected[worst.place]
    text = f"{TITLES[subject]} not the unbroken run's: {worst.name} is "
    if not (got[1:].any() or meant[1:].any()):
        text += f"{got[0]:.6g} and not {meant[0]:.6g}"
    elif not length(got):
        text += "zero"
    else:
        text += f"{wording.share(worst.gap.error)} away" if math.isfinite(worst.gap.error) else "not finite"
    if names[1:]:
        text += f", and {wording.listed(names[1:], 2)} differ{'s' if len(names) == 2 else ''} too"
    return NotResumed(subject, text, worst.gap)


def _numbers(got: Moment, meant: Moment, subject: Subject, when: str = "") -> NotResumed | None:
    own, other = got.numbers.get(subject, {}), meant.numbers.get(subject, {})
    for name, value in other.items():
        if name not in own and subject in (Subject.RATE, Subject.SCALE):
            return NotResumed(subject, f"{name}{when} is missing, and is {value:.6g} in the unbroken run")
        if name in own and not _is_close(own[name], value):
            return NotResumed(subject, f"{name}{when} is {own[name]:.6g} and not {value:.6g}", _gap(own[name], value))
    return None


def _is_close(got: float, meant: float) -> bool:
    both_nan = math.isnan(got) and math.isnan(meant)
    return both_nan or math.isclose(got, meant, rel_tol=SAME_SETTING, abs_tol=NO_SETTING)


def _gap(got: float, meant: float) -> Gap | None:
    error = abs(got - meant) / max(abs(got), abs(meant))
    return Gap(error, SAME_SETTING) if math.isfinite(error) else None


def _at_the_start(pair: RankPair, subject: Subject) -> NotResumed | None:
    return _numbers(*pair.moments[0], subject)


def _in_each_update(pair: RankPair, subject: Subject) -> NotResumed | None:
    """Until chance may have moved a schedule: by a step that overflowed, or by a metric that it follows."""
    follows_a_metric = bool(pair.meant[0].numbers.get(Subject.SCHEDULER))
    for got, meant in pair.moments[: examples.untouched_by_chance(pair) + 1 if follows_a_metric else None]:
        if found := _numbers(got, meant, subject, f" in update {meant.step}"):
            return found
        if got.skipped != meant.skipped:
            break
    return None


def _rate(pair: RankPair, subject: Subject) -> NotResumed | None:
    if found := _in_each_update(pair, subject):
        return found
    got, meant = pair.moments[0]
    for name in sorted(meant.forecasts.keys() & got.forecasts.keys()):
        if len(set(got.forecasts[name])) == len(set(meant.forecasts[name])) == 1:
            continue  # Its function may read the script's own count, which had moved on when it was run ahead.
        for steps, (own, other) in enumerate(zip(got.forecasts[name], meant.forecasts[name], strict=False), 1):
            if not _is_close(own, other):
                text = f"the {name} is at another place in its schedule: {steps} of its steps later, the learning rate"
                return NotResumed(subject, f"{text} will be {own:.6g} and not {other:.6g}", _gap(own, other))
    return None
