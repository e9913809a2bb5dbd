"""Ranks or micro-batches train on the same examples."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from sweepgrad.diagnosis.evidence import Evidence, samples
from sweepgrad.diagnosis.evidence.orders import other_orders
from sweepgrad.diagnosis.evidence.sketches import distance
from sweepgrad.diagnosis.evidence.update import Update
from sweepgrad.diagnosis.tolerances import KINK, ROUNDING
from sweepgrad.diagnosis.verdict import Cause, Finding
from sweepgrad.ledger import Epoch


def find(evidence: Evidence) -> Iterator[Finding]:
    for course in evidence.courses[:1]:
        updates, epoch = course.updates, course.ledger.first(Epoch)
        across_ranks = (_same_indices(updates) or _same_rows(updates)) if updates[0].ranks > 1 else None
        across_ranks = across_ranks or (_other_orders(evidence) if epoch else None)
        twin = course.twin_updates
        if found := across_ranks or _repeated_rows(updates, twin) or _repeated_in_an_update(updates, twin):
            yield replace(found, site=epoch.made_at if epoch else None, fix=found.fix or _fix(evidence, epoch))


def _other_orders(evidence: Evidence) -> Finding | None:
    if not ((orders := other_orders(evidence)) and orders.moved):
        return None
    text = (
        f"the ranks divide the indices among them, but hold the data set in different orders: {orders.moved} "
        f"of its first {orders.read} examples stand at another index on another rank, so their shares overlap"
    )
    fix = "Split or shuffle the data set with one seed on all ranks, as in random_split(..., generator=...)."
    return Finding(text, 1, fix=fix)


def _fix(evidence: Evidence, epoch: Epoch | None) -> str:
    if epoch is None:
        return "Let each rank pick other examples: slice by rank, or seed their generator with seed + rank."
    if epoch.dataset_size is None:
        return "Let the stream give each rank, and each of its workers, a share of its own."
    if evidence.uses("DistributedSampler"):
        return (
            "Check that this loader is given the DistributedSampler, and that the sampler has the process group's "
            "rank and world size, and the same seed on all ranks."
        )
    return ""


def _same_indices(updates: Sequence[Update]) -> Finding | None:
    ranks = updates[0].ranks
    for per_rank in zip(*(samples.epochs(updates, rank) for rank in range(ranks)), strict=False):
        seen: dict[int, tuple[int, int | None, int | None]] = {}  # index: the rank, input and label that it first had
        repeats: list[tuple[int, bool, bool]] = []  # step, the same input, the same label
        within_a_rank = 0
        ordered = sorted(
            ((step, rank, p) for rank, pairs in enumerate(per_rank) for step, p in pairs), key=lambda t: t[0]
        )
        for step, rank, piece in ordered:
            inputs = piece.inputs if len(piece.inputs) == piece.size else []
            for index, row, label in itertools.zip_longest(piece.indices or (), inputs, piece.labels or ()):
                first = seen.setdefault(index, entry := (rank, row, label))
                if index is not None and first is not entry and first[0] == rank:
                    within_a_rank += 1
                elif index is not None and first is not entry:
                    repeats.append((step, row is not None and row == first[1], label is not None and label == first[2]))
        # One index means one example only if ranks hold one data set; each may have a shard of its own.
        labels_tell = len({label for _, _, label in seen.values()}) > 1
        same = sum(same_input or (labels_tell and same_label) for _, same_input, same_label in repeats)
        padding = ranks * max(piece.size or 0 for _, _, piece in ordered)  # at most, and only in the last batches
        early = [step for step, _, _ in repeats if step < ordered[-1][0]]
        if (len(repeats) >= padding or len(early) > ranks) and same >= 0.98 * len(repeats) and within_a_rank < ranks:
            total = len(seen) + len(repeats)
            text = f"{len(repeats)} of the {total} examples in one epoch were repeats of another rank's"
            return Finding(text, repeats[0][0])
    return None


def _same_rows(updates: Sequence[Update]) -> Finding | None:
    """With no indices, or with sampling with replacement: ranks get the very same inputs, update after update."""
    same = []
    for update in updates:
        rows = [[row for piece in samples.pieces(update, rank) for row in piece.inputs] for rank in range(update.ranks)]
        labels = [
            [label for piece in samples.pieces(update, rank) for label in piece.labels or ()]
            for rank in range(update.ranks)
        ]
        same_labels = labels.count(labels[0]) == update.ranks
        # A GPU's atomic sums round differently each time, and in half precision by far more than in fp32.
        limit = KINK if same_labels and labels[0] else ROUNDING
        own_gradients_agree = all(distance(own, update.own_sums[0]) <= limit for own in update.own_sums)
        random = any(piece.random_state for piece in samples.pieces(updates[0]))
        if rows[0] and rows.count(rows[0]) == update.ranks and (own_gradients_agree or (random and same_labels)):
            same.append(update.step)
    if len(same) <= len(updates) / 2:
        return None
    return Finding(f"every rank had the same inputs in {len(same)} of {len(updates)} updates", same[0])


def _rows(updates: Sequence[Update]) -> list[tuple[int, int]]:
    return [(update.step, row) for update in updates for piece in samples.pieces(update) for row in piece.inputs]


def _repeats(rows: list[tuple[int, int]]) -> list[int]:
    """The places of the rows that had come before."""
    first: dict[int, int] = {}
    return [place for place, (_, row) in enumerate(rows) if first.setdefault(row, place) != place]


def _repeated_rows(updates: Sequence[Update], twin: Sequence[Update]) -> Finding | None:
    """Inputs come again, within a stretch in which the twin's hardly do. This needs no indices."""
    own, trusted = _rows(updates), _rows(twin)
    again = _repeats(trusted)
    stretch = min(len(own), next((place for n, place in enumerate(again, 1) if n > 2 + place / 50), len(trusted)))
    repeats = _repeats(own[:stretch])
    padding = len(_rows(updates[:1]))
    # Sampling with replacement repeats by chance. An epoch does not, and at its end everything repeats at once.
    least = 8 if sum(stretch <= place < stretch + 8 for place in again) >= min(8, len(trusted) - stretch) else 20
    if not twin or len(repeats) < 0.15 * stretch or sum(place < stretch - padding for place in repeats) < least:
        return None
    text = f"{len(repeats)} of the first {stretch} inputs had come before, and next to none of the twin's had"
    fix = "" if updates[0].ranks > 1 else "Fetch a new batch for every micro-batch."
    return Finding(text, own[repeats[0]][0], fix=fix, unless=("samples_dropped",))  # Its epochs are shorter.


def _repeated_in_an_update(updates: Sequence[Update], twin: Sequence[Update]) -> Finding | None:
    """As when each worker reads the whole stream. The twin then repeats its examples too, but in its next update."""
    pairs = [[samples.inputs(update) for update in pair] for pair in zip(updates, twin, strict=False)]
    counts = [(len(set(own)), len(set(other))) for own, other in pairs if len(own) == len(other) >= 4]
    fewer = [(own, other) for own, other in counts if own <= 0.6 * other]
    if len(counts) < 3 or len(fewer) < 0.9 * len(counts):
        return None
    text = f"an update holds only {fewer[0][0]} different examples, and the twin's {fewer[0][1]}"
    return Finding(text, 1, unless=("samples_dropped",))


CAUSE = Cause(
    id="duplicated_samples",
    kind="bug",
    check="examples",
    symptom="More GPUs do not shorten an epoch.",
    meaning=__doc__,
    fix="Give each rank its own share of the data: a DistributedSampler with one seed on all ranks, or your "
    "framework's prepared DataLoader.",
    find=find,
    changes_the_gradient=False,
)
