"""Do both commands take as many examples from the same data, in the same kind of order?"""

import itertools
from collections.abc import Iterator

from sweepgrad.diagnosis.against import values
from sweepgrad.diagnosis.against.aspect import OtherBatchSize, OtherExamples, side_by_side
from sweepgrad.diagnosis.answers import Aspect, Side
from sweepgrad.diagnosis.evidence import Course, Evidence, samples
from sweepgrad.ledger import Epoch

LEAST_INDICES = 12  # Fewer may ascend by chance.
MANY_REPEATS = 12  # A sampler that gives this many in one run gives none in another with a chance of 1e-5.
IN_ORDER, SHUFFLED, WITH_REPLACEMENT = "not shuffled", "shuffled", "drawn with replacement"


def aspects(evidence: Evidence) -> Iterator[Aspect]:
    own, other = side_by_side(evidence)
    sites = _where_loaded(own), _where_loaded(other)
    examples = values.aspect(evidence, sites)
    yield from _size(own, other, sites)
    yield examples
    if values.mean_the_same_by_an_index(evidence):  # One may shuffle its data set, and the other its indices.
        yield from _order(own, other, sites)
    sides = Side(_batch(own), sites[0]), Side(_batch(other), sites[1])
    yield Aspect("examples in an update", *sides, "differs" if evidence.other_batch else "agrees", OtherBatchSize)


def _where_loaded(course: Course) -> str | None:
    return next((epoch.made_at for epoch in course.ledger.of(Epoch)), None)


def _batch(course: Course) -> str:
    size, ranks = samples.typical([samples.examples(update) for update in course.updates]), course.ledger.world_size
    parts = [f"{ranks} ranks"] * (ranks > 1) + [f"{course.window} micro-batches"] * (course.window > 1)
    return f"{size}, as {' x '.join(parts)} of {size / ranks / course.window:g}" if parts else str(size)


def _size(own: Course, other: Course, sites: tuple[str | None, str | None]) -> Iterator[Aspect]:
    """Each rank may hold the whole data set, or its own share of it."""
    sizes = [_sizes(course) for course in (own, other)]
    if not all(sizes):
        return
    closest = min(itertools.product(*sizes), key=lambda pair: abs(pair[0] - pair[1]))
    alike = abs(closest[0] - closest[1]) < max(own.ledger.world_size, other.ledger.world_size)
    shown = closest if alike else (sizes[0][0], sizes[1][0])
    sides = [Side(f"{size:,} examples", site) for size, site in zip(shown, sites, strict=True)]
    yield Aspect("data set", sides[0], sides[1], "agrees" if alike else "differs", OtherExamples)


def _sizes(course: Course) -> list[int]:
    """Rank 0's, and the sum over all ranks if each goes through all of its own."""
    epochs = next(iter(course.ledger.across(Epoch)), ())
    pieces = samples.pieces(course.updates[0], 0)
    if not (epochs and pieces and pieces[0].indices and all(epoch.dataset_size for epoch in epochs)):
        return []
    size = epochs[0].dataset_size or 0
    takes_all = ((epochs[0].batches or 0) + 1) * len(pieces[0].indices) > size
    return [size, *([sum(epoch.dataset_size or 0 for epoch in epochs)] if takes_all else [])]


def _order(own: Course, other: Course, sites: tuple[str | None, str | None]) -> Iterator[Aspect]:
    indices = [_first_epoch(course) for course in (own, other)]
    if min(map(len, indices)) < LEAST_INDICES:
        return
    indices = [some[: min(map(len, indices))] for some in indices]
    repeats = [len(some) - len(set(some)) for some in indices]
    kinds = [IN_ORDER if some == sorted(set(some)) else SHUFFLED for some in indices]
    if max(repeats) >= MANY_REPEATS:
        kinds = [WITH_REPLACEMENT if count else kind for count, kind in zip(repeats, kinds, strict=True)]
    sides = Side(kinds[0], sites[0]), Side(kinds[1], sites[1])
    yield Aspect("order", *sides, "agrees" if kinds[0] == kinds[1] else "differs", OtherExamples)


def _first_epoch(course: Course) -> list[int]:
    """Rank 0's indices, without the last micro-batch, which may be padded with the first ones."""
    passes = samples.epochs(course.updates, 0)
    return [index for _, piece in passes[0][:-1] for index in piece.indices or ()] if passes else []
