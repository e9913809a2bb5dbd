"""An epoch leaves out examples that the reference's has, beyond a last partial batch."""

import math
from collections.abc import Iterator

from sweepgrad.diagnosis.evidence import Course, Evidence, samples
from sweepgrad.diagnosis.verdict import Cause, Finding
from sweepgrad.ledger import Coverage, Epoch, Piece, Role


def find(evidence: Evidence) -> Iterator[Finding]:
    if not evidence.courses or not (main := evidence.courses[0]).twin_updates:
        return
    batch = max(samples.typical([samples.examples(u) for u in run]) for run in (main.updates, main.twin_updates))
    epoch = main.ledger.first(Epoch)
    for counts in (_by_the_samplers(evidence), _by_what_was_used(main)):
        if counts and epoch and counts[2] - counts[1] >= batch + main.updates[0].ranks:
            drawn, different, meant = counts
            text = f"an epoch holds {different} different examples over all ranks, and the twin's {meant}"
            yield Finding(text, 1, epoch.made_at, _fix(evidence, drawn, meant))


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
    used_up = all(len(pairs) >= (epoch.batches or 0) for pairs, epoch in _first_pass(course))
    return (used, used, meant) if used and meant and (several or used_up) else None


def _first_pass(course: Course) -> list[tuple[list[tuple[int, Piece]], Epoch]]:
    return list(zip(samples.epochs(course.updates, 0)[:1], course.ledger.of(Epoch), strict=False))


def _fix(evidence: Evidence, drawn: int, meant: int) -> str:
    ranks = evidence.cell.world_size
    if ranks > 1 and math.isclose(drawn * ranks, meant, rel_tol=0.1):
        own = "the DistributedSampler" if evidence.uses("DistributedSampler") else "your own sharding"
        return (
            f"The data is divided among the ranks twice. Keep one of the two: if your framework shards the loader that "
            f"it is given, take {own} out of the script."
        )
    if drawn >= meant:
        return "The ranks' shares overlap. Give every rank's sampler the same seed, and that rank's own number."
    return ""


CAUSE = Cause(
    id="samples_dropped",
    kind="bug",
    check="examples",
    symptom="Epochs are shorter than they should be, and the model overfits sooner.",
    meaning=__doc__,
    fix="Shard the data exactly once, with the rank and world size of the process group, and let every rank run "
    "through its whole share.",
    find=find,
    changes_the_gradient=False,
)
