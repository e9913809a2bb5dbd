"""Compare a script with its twin where the two happened to have the same weights and examples.

That was format 1's only comparison. It has no floor, so only an agreement or an exact explanation counts.
"""

from collections.abc import Iterator
from dataclasses import replace

from sweepgrad.diagnosis.evidence import samples, windows
from sweepgrad.diagnosis.evidence.comparison import Comparison
from sweepgrad.diagnosis.evidence.sketches import distance, length
from sweepgrad.diagnosis.tolerances import FORMAT_1, KINK, ROUNDING, SAME_WEIGHTS
from sweepgrad.ledger import Gap, Ledger


def compare(cell: Ledger | None, twin: Ledger | None) -> Iterator[Comparison]:
    others = windows.updates_of(twin)
    for update, other in zip(windows.updates_of(cell, others), others, strict=False):
        if distance(update.rows[0].weights, other.rows[0].weights) > SAME_WEIGHTS:
            break
        own, meant = (sorted(samples.inputs(u)) for u in (update, other))
        indices = [sorted(i for piece in samples.pieces(u) for i in piece.indices or ()) for u in (update, other)]
        same = len(set(meant)) > 1 and (own == meant or bool(indices[0] and indices[0] == indices[1]))
        if same and update.finite and other.finite and other.fit.unclipped.any():
            got, expected = update.fit.unclipped, other.fit.unclipped
            size = max(length(expected), 0.1 * update.magnitude * abs(other.fit.factors[0]))
            gap = Gap(length(got - expected) / size, FORMAT_1 if update.step == 1 else KINK)
            found = Comparison(update, got, expected, gap, gap, "agrees" if gap.score <= 1 else "unsure", other)
            exact = Gap(gap.error, ROUNDING if update.step == 1 else KINK)
            differs = exact.score > 1 and found.explained
            yield replace(found, whole=exact, worst=exact, outcome="differs") if differs else found
