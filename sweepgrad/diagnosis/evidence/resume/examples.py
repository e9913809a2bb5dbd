"""Whether a resumed run's micro-batches hold the examples that come next, and how far chance has a hand in them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

from sweepgrad.diagnosis.evidence.resume.pairs import RankPair
from sweepgrad.ledger.resumes import Drawn, Intake, RestOfEpoch

IN_A_ROW = 3  # micro-batches that must be found elsewhere. A small one may come twice by chance.

# elsewhere: the unbroken run had these examples at another time. seen: some came earlier in this epoch.
# other: none of that. altered: the same examples have other values. drawn: other examples, picked at random.
Kind = Literal["elsewhere", "seen", "other", "altered", "drawn"]


@dataclass(frozen=True)
class OtherExamples:
    kind: Kind
    place: int  # among the micro-batches that are compared
    got: Intake
    meant: Intake
    source: Intake | None = None  # elsewhere: where the unbroken run had them
    seen: int = 0  # seen: how many of the rest of this epoch's


def left_out(pair: RankPair) -> int:
    """The micro-batches of the first update that came before the checkpoint, if the script went on within a window."""
    own, meant = pair.windows[0]
    missing = len(meant) - len(own)
    if not own or missing <= 0 or _same(own[0], meant[0]):
        return 0
    return missing if _same(own[0], meant[missing]) or meant[missing].epoch != meant[missing - 1].epoch else 0


def side_by_side(pair: RankPair) -> list[tuple[Intake, Intake]]:
    own = [intake for window, _ in pair.windows for intake in window]
    meant = [intake for _, window in pair.windows for intake in window]
    return list(zip(own, meant[left_out(pair) :], strict=False))


def of_examples(pair: RankPair) -> list[tuple[Intake, Intake]]:
    """Beside a DataLoader, a backward that has none of its batches may run on noise, as a generator's does."""
    loaded = _has_a_loader(pair)
    return [
        (got, meant)
        for got, meant in side_by_side(pair)
        if got.rows is not None and meant.rows is not None and (meant.epoch is not None or not loaded)
    ]


def first_other(pair: RankPair) -> OtherExamples | None:
    """Examples that chance has only altered, as by augmentation, are the same ones."""
    both = of_examples(pair)
    for place, (got, meant) in enumerate(both):
        if got.rows == meant.rows or (_same(got, meant) and _altered_by_chance(got, meant)):
            continue
        following = [own for own, _ in both[place : place + IN_A_ROW]]
        source = _elsewhere(pair, following, meant, lambda one, other: one.rows == other.rows)
        if source is None and _same(got, meant):
            return OtherExamples("altered", place, got, meant)
        if source := source or _elsewhere(pair, following, meant, _same):
            return OtherExamples("elsewhere", place, got, meant, source)
        if seen := _seen_in_this_epoch(pair, both, place):
            return OtherExamples("seen", place, got, meant, seen=seen)
        return OtherExamples("drawn" if _picked_by_chance(pair, got, meant) else "other", place, got, meant)
    return None


def untouched_by_chance(pair: RankPair) -> int:
    """The first so many moments had the same inputs and the same random numbers in both runs."""
    for got, meant in side_by_side(pair):
        later = {*_drawn(meant, Drawn.MODEL, Drawn.AFTER), *_drawn(got, Drawn.MODEL, Drawn.AFTER)}
        other_later = any(got.given.get(name) != meant.given.get(name) for name in later)
        if (got.whole, got.rows) != (meant.whole, meant.rows) or other_later or _differ(got, meant, Drawn.BEFORE):
            return got.moment
    return len(pair.moments)


def not_restored(pair: RankPair) -> list[str]:
    """The generators that training draws from, and that the resumed run began with in another state."""
    both = side_by_side(pair)
    if not both:
        return []
    got, meant = both[0]
    used = {name for _, other in both for name in _drawn(other, *Drawn)}
    if got.rows == meant.rows:  # A sampler may seed its generator anew for each epoch.
        used = {name for _, other in both for name in _drawn(other, *set(Drawn) - {Drawn.PICKING})}
    if any(own.whole != other.whole and own.workers for own, other in both):
        used.add("torch")  # It seeds the workers.
    return sorted(name for name in used if got.random.get(name) != meant.random.get(name))


def _has_a_loader(pair: RankPair) -> bool:
    return any(intake.epoch is not None for intake in pair.every_intake)


def _same(got: Intake, meant: Intake) -> bool:
    """The resumed run may load from a Subset, whose indices are its own."""
    if got.rows is not None and got.rows == meant.rows:
        return True
    if got.indices and meant.indices and got.dataset_size == meant.dataset_size:
        return got.indices == meant.indices
    return got.labels is not None and got.labels == meant.labels


def _drawn(intake: Intake, *when: Drawn) -> Iterator[str]:
    return (name for one in when for name in intake.drew.get(one, ()))


def _differ(got: Intake, meant: Intake, *when: Drawn) -> bool:
    """A generator that the unbroken run drew from then was in another state."""
    return any(got.random.get(name) != meant.random.get(name) for name in _drawn(meant, *when))


def _altered_by_chance(got: Intake, meant: Intake) -> bool:
    """A batch may have been loaded long before its forward, by which time the generators agree again."""
    return meant.workers or any(_drawn(meant, Drawn.LOADING, Drawn.BEFORE, Drawn.AFTER))


def _picked_by_chance(pair: RankPair, got: Intake, meant: Intake) -> bool:
    if meant.epoch is None:  # The loop picks them itself, perhaps one micro-batch ahead.
        return any(name for other in pair.every_intake[1:] for name in _drawn(other, Drawn.BEFORE, Drawn.AFTER))
    by_index = meant.indices is not None and got.dataset_size == meant.dataset_size
    return any(_drawn(meant, Drawn.PICKING)) or (not by_index and _altered_by_chance(got, meant))


def _elsewhere(
    pair: RankPair, following: list[Intake], meant: Intake, same: Callable[[Intake, Intake], bool]
) -> Intake | None:
    """The nearest place at which the unbroken run had these micro-batches, one after another."""
    loaded = _has_a_loader(pair)
    every = [other for other in pair.every_intake if other.rows is not None and (other.epoch is not None or not loaded)]
    here = next(place for place, other in enumerate(every) if other is meant)
    places = [
        place
        for place in range(len(every) - len(following) + 1)
        if place != here and all(map(same, following, every[place : place + len(following)]))
    ]
    is_telling = len(following) == IN_A_ROW or sum(own.size for own in following) > IN_A_ROW
    return every[min(places, key=lambda place: abs(place - here))] if places and is_telling else None


def _seen_in_this_epoch(pair: RankPair, both: list[tuple[Intake, Intake]], place: int) -> int:
    """Of a sampler that gives each example once. Only the epoch that the checkpoint fell into has a past."""
    got, meant = both[place]
    if not (got.indices and meant.indices) or got.dataset_size != meant.dataset_size or meant.epoch != both[0][1].epoch:
        return 0
    epoch = [other for other in pair.every_intake if other.epoch == meant.epoch]
    batches = {tuple(other.indices or ()): other.moment for other in reversed(epoch)}  # One may have two backwards.
    indices = [index for batch in batches for index in batch]
    own, unbroken = (next(iter(run.of(RestOfEpoch, pair.rank)), None) for run in (pair.resumed, pair.unbroken))
    if len(set(indices)) < len(indices) or (unbroken and not unbroken.once):
        return 0
    before = {index for batch, moment in batches.items() if moment < pair.start for index in batch}
    rest = {index for one, _ in both[place:] if one.epoch == got.epoch for index in one.indices or ()}
    return len(before & (rest | own.indices() if own and own.epoch == got.epoch else rest))
