"""Does a script's update hold as many examples as its twin's?"""

import statistics
from collections.abc import Sequence

from sweepgrad.diagnosis.evidence import samples
from sweepgrad.diagnosis.evidence.update import Update
from sweepgrad.diagnosis.evidence.weighting import weightings

FIXED_SIZES = 3  # A fixed batch has no more sizes: its own, a short one, and a padded one.
ABOUT_AS_MANY = 0.25  # Where sizes vary, their means may be this far apart.
NEARER = 0.1  # of the gap that the sizes would make, by which the losses' counts may be apart


def other_batch(updates: Sequence[Update], twin: Sequence[Update]) -> tuple[int, int] | None:
    """Both sizes, if they differ."""
    own, other = samples.pieces(updates[0]), samples.pieces(twin[0])
    if not own or not other:
        return None
    # Without a DataLoader to say so, the batch lies along the axis that the layout changed. Some put time first.
    axis = int(own[0].shape[0] == other[0].shape[0] and own[0].shape[1:2] != other[0].shape[1:2])
    sizes, meant = ([samples.examples(update, axis) for update in run] for run in (updates, twin))
    if len(set(meant)) > FIXED_SIZES:  # Batches of varying size, such as by a token budget.
        size, reference = round(statistics.fmean(sizes)), round(statistics.fmean(meant))
        if abs(size - reference) < ABOUT_AS_MANY * reference:
            return None
    elif (size := samples.typical(sizes)) == (reference := samples.typical(meant)):
        return None
    return None if not reference or _losses_count_alike(updates, twin, size / reference) else (size, reference)


def _losses_count_alike(updates: Sequence[Update], twin: Sequence[Update], ratio: float) -> bool:
    """What looked like an example may be none: every loss is over as many units as the twin's, not `ratio` times."""

    def count(run: Sequence[Update], key: str) -> float:
        return statistics.median(found[key].count for update in run if key in (found := weightings(update)))

    keys = weightings(updates[0]).keys() & weightings(twin[0]).keys()
    counts = [(count(updates, key), count(twin, key)) for key in keys]
    return bool(counts) and all(abs(own - other) < NEARER * min(1, abs(ratio - 1)) * other for own, other in counts)
