"""Does an epoch hold every example that the twin's does, up to a last partial batch?"""

from collections.abc import Iterator
from dataclasses import dataclass

from sweepgrad.diagnosis.answers import Difference
from sweepgrad.diagnosis.evidence import Course, Evidence, samples
from sweepgrad.ledger import Coverage, Epoch, Role


@dataclass(frozen=True, kw_only=True)
class LeftOut(Difference):
    drawn: int  # by all ranks, repeats included
    meant: int


def differences(evidence: Evidence, main: Course) -> Iterator[Difference]:
    epoch = main.ledger.first(Epoch)
    if not (main.twin_updates and epoch):
        return
    batch = max(samples.typical([samples.examples(u) for u in run]) for run in (main.updates, main.twin_updates))
    for drawn, different, meant in filter(None, [_by_the_samplers(evidence), _by_what_was_used(main)]):
        if meant - different >= batch + main.updates[0].ranks:
            text = f"an epoch holds {different} different examples over all ranks, and the twin's {meant}"
            yield LeftOut(text, 1, epoch.made_at, drawn=drawn, meant=meant)


def _by_the_samplers(evidence: Evidence) -> tuple[int, int, int] | None:
    """The examples that the cell draws, the different ones among them, and the twin's. This needs no whole epoch."""
    twin = evidence.replays.get(Role.TWIN)
    whole = twin.first(Coverage) if twin else None
    if twin is None or whole is None or evidence.exact is None:
        return None
    own, meant = samples.covered(evidence.exact, whole.dataset_size), samples.covered(twin, whole.dataset_size)
    if own is None or meant is None:
        return None
    # With replacement, the number of different examples is chance. So is a replay's overlap between ranks, unless the
    # main run shows one too.
    by_chance = meant[1] < meant[0] or (own[1] < own[0] and not _ranks_overlap(evidence.courses[0]))
    return (own[0], own[0], meant[0]) if by_chance else (own[0], own[1], meant[1])


def _ranks_overlap(course: Course) -> bool:
    ranks = range(course.updates[0].ranks)
    firsts = [pairs for rank in ranks for pairs in samples.epochs(course.updates, rank)[:1]]
    rows = [
        {pair for _, piece in pairs for pair in zip(piece.indices or (), piece.labels or (), strict=False)}
        for pairs in firsts
    ]
    return sum(map(len, rows)) - len(set().union(*rows)) >= len(ranks)


def _by_what_was_used(course: Course) -> tuple[int, int, int] | None:
    """A stream has no sampler to ask, and a loop may leave its loader early."""
    used = samples.in_first_epoch(course.updates, course.ledger)
    meant = samples.in_first_epoch(course.twin_updates, course.twin) if course.twin else None
    several = len(samples.epochs(course.updates, 0)) > 1 and len(samples.epochs(course.twin_updates, 0)) > 1
    # A script that ends after so many micro-batches makes fewer updates, which is another matter.
    passes, epoch = samples.epochs(course.updates, 0), course.ledger.first(Epoch)
    used_up = not (passes and epoch) or len(passes[0]) >= (epoch.batches or 0)
    return (used, used, meant) if used and meant and (several or used_up) else None
