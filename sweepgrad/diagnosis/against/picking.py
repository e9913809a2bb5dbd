"""Do both commands' samplers pick the same examples, as often, and in the same kind of order?"""

import math
import sys
from collections.abc import Iterator

import numpy as np

from sweepgrad.diagnosis import tolerances
from sweepgrad.diagnosis.against.aspect import OtherExamples, both, side_by_side
from sweepgrad.diagnosis.answers import Aspect, Remark, Side
from sweepgrad.diagnosis.evidence import Course, Evidence, samples
from sweepgrad.ledger import Coverage, Epoch, Role, Sketch
from sweepgrad.ledger.against import Sampled

ORDER, PICKED = "order", "examples in an epoch"
IN_ORDER, SHUFFLED, WITH_REPLACEMENT = "not shuffled", "shuffled", "drawn with replacement"
FIXED = "the same in each epoch"
LEAST_INDICES = 12  # Fewer may ascend by chance.
MANY_REPEATS = 12  # A sampler that gives this many in one run gives none in another with a chance of 1e-5.
LEAST_UNEVENNESS = 0.05  # the mean squared gap between two samplers' weights, whose mean is 1
Sites = tuple[str | None, str | None]


def aspects(evidence: Evidence, sites: Sites) -> Iterator[Aspect]:
    courses = side_by_side(evidence)
    runs = [evidence.replays.get(role) for role in (Role.DRAWS, Role.DRAWS_OF_THE_OTHER)]
    own, other = (next(iter(run.across(Sampled)), ()) if run else () for run in runs)
    indices = [own[0].first, other[0].first] if own and other else list(map(_first_epoch, courses))
    if min(map(len, indices)) < LEAST_INDICES:
        return
    length = min(*map(len, indices), *map(_share_of_a_rank, courses))  # An endless sampler then starts again.
    kinds = _kinds([some[: max(length, LEAST_INDICES)] for some in indices])
    if own and other and kinds == [SHUFFLED, SHUFFLED] and own[0].is_fixed != other[0].is_fixed:
        fixed = 0 if own[0].is_fixed else 1
        repeats = _repeats_its_order(courses[fixed])
        kinds[fixed] = SHUFFLED if repeats is False else FIXED
        if repeats is None:  # The script may make a new sampler for each epoch.
            text = "Only one command's sampler gives the same order again. Raise steps into the second epoch."
            sides = Side(kinds[0], sites[0]), Side(kinds[1], sites[1])
            yield Aspect(ORDER, *sides, "unknown", doubt=Remark("order_may_be_fixed", text))
            return
    sides = Side(kinds[0], sites[0]), Side(kinds[1], sites[1])
    yield Aspect(ORDER, *sides, "agrees" if kinds[0] == kinds[1] else "differs", OtherExamples)
    if not (own and other) or kinds[0] != kinds[1]:
        return
    if any(len(set(ranks[0].first)) < len(ranks[0].first) for ranks in (own, other)):
        # Ranks that draw alike count once.
        counts = [np.unique([one.counts for one in ranks], axis=0).sum(axis=0) for ranks in (own, other)]
        yield from _weights(counts[0], counts[1], sites)
        return
    epochs = [next(iter(run.across(Coverage)), ()) if run else () for run in runs]
    if all(epochs):
        picked = [np.any(list(map(samples.picked, ranks)), axis=0) for ranks in epochs]
        yield from _subsets(picked[0], picked[1], max(samples.examples(run.updates[0]) for run in courses), sites)


def _first_epoch(course: Course) -> list[int]:
    """Rank 0's indices, without the last micro-batch, which may be padded with the first ones."""
    passes = samples.epochs(course.updates, 0)
    return [index for _, piece in passes[0][:-1] for index in piece.indices or ()] if passes else []


def _share_of_a_rank(course: Course) -> int:
    epoch = course.ledger.first(Epoch)
    return epoch.dataset_size // course.ledger.world_size if epoch and epoch.dataset_size else sys.maxsize


def _repeats_its_order(course: Course) -> bool | None:
    """None if no second epoch was reached."""
    passes = samples.epochs(course.updates, 0)
    return passes[0][0][1].indices == passes[1][0][1].indices if len(passes) > 1 else None


def _kinds(indices: list[list[int]]) -> list[str]:
    repeats = [len(some) - len(set(some)) for some in indices]
    kinds = [IN_ORDER if some == sorted(set(some)) else SHUFFLED for some in indices]
    if max(repeats) < MANY_REPEATS:
        return kinds
    return [WITH_REPLACEMENT if count else kind for count, kind in zip(repeats, kinds, strict=True)]


def _weights(own: Sketch, other: Sketch, sites: Sites) -> Iterator[Aspect]:
    """How often each index was drawn. The squared gap between the two distributions is estimated without bias."""
    draws, its_draws, together = own.sum(), other.sum(), own + other
    if not (draws and its_draws):
        return
    squared_gap = ((own / draws - other / its_draws) ** 2 - own / draws**2 - other / its_draws**2).sum()
    standard_error = math.sqrt(2 * (together * (together - 1)).sum()) / (draws * its_draws)
    if squared_gap > tolerances.STANDARD_ERRORS * standard_error + LEAST_UNEVENNESS / len(own):
        text = f"drawn with weights that are {math.sqrt(squared_gap * len(own)):.0%} off, on average"
        sentence = "the examples are {own}, from those of the other command's sampler: {other}"
        sides = Side(text, sites[0]), Side(WITH_REPLACEMENT, sites[1])
        yield Aspect(PICKED, *sides, "differs", OtherExamples, sentence=sentence)


def _subsets(own: np.ndarray, other: np.ndarray, batch: int, sites: Sites) -> Iterator[Aspect]:
    """Whether each index comes in an epoch. Either command may leave out a last batch."""
    counts, in_common, size = (int(own.sum()), int(other.sum())), int(np.logical_and(own, other).sum()), len(own)
    if max(counts) - in_common <= batch:
        return
    shares = [f"{count / size:.0%} of the data set" for count in counts]
    expected = counts[0] * counts[1] / size
    by_chance = tolerances.STANDARD_ERRORS * math.sqrt(expected * (1 - counts[0] / size) * (1 - counts[1] / size))
    both_are_drawn = abs(in_common - expected) <= by_chance and _is_scattered(own) and _is_scattered(other)
    if abs(counts[0] - counts[1]) <= batch and both_are_drawn:
        text = "Whether it matters that the samplers pick other parts of the data set, as another seed would."
        yield Aspect(PICKED, *both(shares[0], sites), "does not apply", doubt=Remark("another_split", text))
        return
    sides = Side(f"{shares[0]}, with {in_common / size:.0%} in common", sites[0]), Side(shares[1], sites[1])
    yield Aspect(PICKED, *sides, "differs", OtherExamples)


def _is_scattered(picked: np.ndarray) -> bool:
    """Neighbours differ at least half as often as those of a random part would."""
    share = picked.mean()
    return bool((picked[1:] != picked[:-1]).mean() >= share * (1 - share))
