"""Do both commands take as many examples from as much data?"""

import itertools
from collections.abc import Iterator

from sweepgrad.diagnosis.against import picking, values
from sweepgrad.diagnosis.against.aspect import OtherBatchSize, OtherExamples, side_by_side
from sweepgrad.diagnosis.answers import Aspect, Side
from sweepgrad.diagnosis.evidence import Course, Evidence, samples
from sweepgrad.ledger import Epoch


def aspects(evidence: Evidence) -> Iterator[Aspect]:
    own, other = side_by_side(evidence)
    sites = _where_loaded(own), _where_loaded(other)
    examples = values.aspect(evidence, sites)
    yield from _size(own, other, sites)
    yield examples
    if values.mean_the_same_by_an_index(evidence):  # One may shuffle its data set, and the other its indices.
        yield from picking.aspects(evidence, sites)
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
