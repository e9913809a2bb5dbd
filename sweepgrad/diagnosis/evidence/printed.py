"""Compare each watched number of a script with its twin's. A gap counts only when the weights do not explain it."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from sweepgrad.diagnosis.evidence import samples, windows
from sweepgrad.diagnosis.evidence.sketches import distance
from sweepgrad.diagnosis.evidence.update import Update
from sweepgrad.diagnosis.tolerances import PRINTED, PRINTED_WITH_DRIFT, SAME_VALUES, SAME_WEIGHTS
from sweepgrad.ledger import Coverage, Epoch, Fed, Gap, Ledger, Printed, Replay, Role, Row, Seen

Pair = tuple[Printed, Printed]  # the cell's and the twin's
ONE_DIGIT = 1.01  # Two numbers that are equal may be printed one unit apart.
SHARDED = 1.5  # A rank that draws less than its data set by this factor has a share of it.
PADDING_WEIGHS = 4  # at most this many times its share of the examples, as when they are the worst
RECENT, ABOUT_THE_SAME_LOSS = 8, 0.15  # updates, and how far their summed losses may be apart


@dataclass(frozen=True)
class Numbers:
    own: Printed
    other: Printed
    gap: Gap
    when: str


@dataclass(frozen=True)
class Watched:
    name: str
    printed: bool  # by both
    pairs: list[Pair]  # after the same update of the main runs
    compared: list[Numbers]  # where the weights were close enough to tell
    same_training_loss: bool  # about, before the last pair


def names(ledger: Ledger) -> list[str]:
    return list(dict.fromkeys(fact.value for fact in ledger.facts(Seen.WATCH)))


def by_step(ledger: Ledger, name: str) -> dict[int, list[Printed]]:
    """Those of the first rank that has any."""
    ranks = ([one for one in ledger.of(Printed, rank) if one.name == name] for rank in range(ledger.world_size))
    found = defaultdict(list)
    for number in next(filter(None, ranks), []):
        found[number.step].append(number)
    return found


def _pairs(cell: Ledger, twin: Ledger, name: str) -> list[Pair]:
    own, other = by_step(cell, name), by_step(twin, name)
    # A number that is printed for every micro-batch is a running figure, with no counterpart in the twin.
    steps = [step for step in own if len(own[step]) == len(other.get(step, ()))]
    return [pair for step in steps for pair in zip(own[step], other[step], strict=True)]


def watch(cell: Ledger, twin: Ledger, replays: Mapping[str, Ledger], low_precision: bool) -> list[Watched]:
    return [_watched(name, cell, twin, replays, low_precision) for name in names(cell)]


def _watched(name: str, cell: Ledger, twin: Ledger, replays: Mapping[str, Ledger], low_precision: bool) -> Watched:
    pairs, runs = _pairs(cell, twin, name), (windows.updates_of(cell), windows.updates_of(twin))
    chance = {fact.value for run in (cell, twin) for fact in run.facts(Seen.RANDOM_EVALUATION)}
    compared = []
    if not (low_precision or chance):  # The twin runs in fp32, so its number is another at the same weights.
        allowed = [(pair, _allowance(*pair, *runs)) for pair in pairs]
        compared = [_compared(pair, limit, "at the same weights") for pair, limit in allowed if limit]
    if "outside" not in chance and (not pairs or len(compared) < len(pairs)):
        fed = [pair for pair in _fed_pairs(replays, name) if pair[0].step or not chance]
        compared += [_compared(pair, PRINTED, "at the same weights and examples") for pair in fed]
    compared = [found for found in compared if not _ranks_have_parted(runs[0], found.own.step)]
    same_loss = bool(pairs) and _losses_agree(pairs[-1][0].step, *runs)
    return Watched(name, bool(by_step(cell, name) and by_step(twin, name)), pairs, compared, same_loss)


def _ranks_have_parted(updates: Sequence[Update], step: int) -> bool:
    """A number is compared at rank 0's weights, and may then come from others too."""
    rows = [update.rows for update in updates[: step + 1]]
    return any(distance(row.weights, own[0].weights) > SAME_WEIGHTS for own in rows for row in own)


def _compared(pair: Pair, limit: float, when: str) -> Numbers:
    own, other = pair
    size = abs(other.value) or abs(own.value) or 1.0
    rounding = ONE_DIGIT * max(own.resolution, other.resolution) * (own.resolution < 1)
    return Numbers(own, other, Gap(abs(own.value - other.value) / size, limit + rounding / size), when)


def _fed_pairs(replays: Mapping[str, Ledger], name: str) -> list[Pair]:
    """Those before which the twin had every one of the cell's updates."""
    exact, twin = replays.get(Role.EXACT), replays.get(Role.TWIN)
    order = exact.first(Replay) if exact else None
    if exact is None or twin is None or order is None:
        return []
    if order.skipped_updates and len(exact.of(Coverage)) > len(exact.of(Epoch)) + 1:
        return []  # It may have been measured on the shortened training data.
    # A sampler's padding reaches the twin as examples, and only the cell knows to leave it out.
    passes = [samples.epochs(windows.updates_of(exact), rank)[:1] for rank in range(exact.world_size)]
    indices = [i for own in passes for epoch in own for _, piece in epoch for i in piece.indices or ()]
    padded = len(indices) > len(set(indices))
    if ranks := next(iter(exact.across(Coverage)), None):
        padded |= sum(own.drawn for own in ranks) > ranks[0].dataset_size >= ranks[0].drawn * SHARDED
    fed = {entry.step for entry in twin.of(Fed)}
    return [
        (own, other)
        for own, other in _pairs(exact, twin, name)
        if fed >= set(range(1, own.step + 1))
        and (own.step or own.weights is not None)
        and _drift((own, other), exact.of(Row), twin.of(Row)) <= SAME_WEIGHTS
        and not (padded and _compared((own, other), PRINTED, "").gap.score > 1 and _within_padding(own, other, exact))
    ]


def _drift(pair: Pair, rows: Sequence[Row], twin: Sequence[Row]) -> float:
    """Between the weights at which the two were printed. Sharded ones are known only from the update that follows."""
    own, other = pair
    if own.weights is not None and other.weights is not None:
        return distance(own.weights, other.weights)
    following = [row.weights for run in (rows, twin) for row in run if row.step == own.step + 1]
    return distance(*following) if len(following) == 2 and following[0].shape == following[1].shape else math.inf


def _within_padding(own: Printed, other: Printed, exact: Ledger) -> bool:
    """A gap that the repeats of one last batch could make."""
    epochs = next(iter(exact.across(Coverage)), ())
    order = exact.first(Replay)
    cut = order.skipped_updates * order.window * sum(own.batch for own in epochs) if order else 0
    drawn = sum(own.drawn for own in epochs)
    share = (drawn - epochs[0].dataset_size) / (drawn - cut) if epochs else 1.0
    return abs(own.value - other.value) <= PADDING_WEIGHS * abs(share) * abs(other.value)


def _allowance(own: Printed, other: Printed, updates: Sequence[Update], twin: Sequence[Update]) -> float | None:
    """The relative gap that the difference in weights could explain; None if it could explain any."""
    if _drift((own, other), *([update.rows[0] for update in run] for run in (updates, twin))) < SAME_WEIGHTS:
        return PRINTED
    # Adam moves weights that have no effect by whole steps. Equal gradients show that two models still act alike.
    last = [run[own.step - 1] for run in (updates, twin) if 0 < own.step <= len(run)]
    alike = len(last) == 2 and all(u.finite for u in last) and distance(*(u.fit.unclipped for u in last)) < SAME_VALUES
    return PRINTED_WITH_DRIFT if alike else None


def _losses_agree(step: int, updates: Sequence[Update], twin: Sequence[Update]) -> bool:
    def recent(run: Sequence[Update]) -> float:
        window = run[max(0, step - RECENT) : max(step, 1)]
        return sum((b.loss or 0.0) / u.ranks for u in window for rank in u.backwards for b in rank)

    return math.isclose(recent(updates), recent(twin), rel_tol=ABOUT_THE_SAME_LOSS)
