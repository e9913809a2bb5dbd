"""Do ranks or micro-batches train on the same examples?"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from sweepgrad.diagnosis.answers import Difference
from sweepgrad.diagnosis.evidence import Course, Evidence, samples
from sweepgrad.diagnosis.evidence.orders import other_orders
from sweepgrad.diagnosis.evidence.sketches import distance
from sweepgrad.diagnosis.evidence.update import Update
from sweepgrad.diagnosis.tolerances import KINK, ROUNDING
from sweepgrad.ledger import Epoch, Piece

NEARLY_ALL = 0.98  # of the repeated indices must have the same input or label. Augmentation may hide a few.
# Without indices, the twin's inputs hardly repeat until it has had FEW repeats and a SELDOM share besides. In that
# stretch, the cell's must repeat OFTEN: A_RUN of times where an epoch's end follows, and otherwise BEYOND_CHANCE.
FEW, SELDOM, OFTEN, A_RUN, BEYOND_CHANCE = 2, 0.02, 0.15, 8, 20
# Within updates of at least LEAST_BATCH examples, MOST must hold only ABOUT_HALF as many different ones as the twin's.
LEAST_BATCH, MOST, ABOUT_HALF = 4, 0.9, 0.6


class Repeats(Difference):
    pass


class OtherOrders(Repeats):
    """The ranks divide the indices among them, and mean other examples by them."""


class MoreRepeats(Repeats):
    """Than the twin's. Shorter epochs have that effect too."""


def differences(evidence: Evidence, main: Course) -> Iterator[Difference]:
    updates, twin, epoch = main.updates, main.twin_updates, main.ledger.first(Epoch)
    found = (_same_indices(updates) or _same_rows(updates)) if updates[0].ranks > 1 else None
    found = found or (_other_orders(evidence) if epoch else None)
    if found := found or _repeated_rows(updates, twin) or _repeated_in_an_update(updates, twin):
        yield replace(found, site=epoch.made_at if epoch else None)


def _other_orders(evidence: Evidence) -> Difference | None:
    if not ((orders := other_orders(evidence)) and orders.moved):
        return None
    text = (
        f"the ranks divide the indices among them, but hold the data set in different orders: {orders.moved} "
        f"of its first {orders.read} examples stand at another index on another rank, so their shares overlap"
    )
    return OtherOrders(text, 1)


def _same_indices(updates: Sequence[Update]) -> Difference | None:
    ranks = updates[0].ranks
    for epoch in zip(*(samples.epochs(updates, rank) for rank in range(ranks)), strict=False):
        pieces = [(step, rank, piece) for rank, pairs in enumerate(epoch) for step, piece in pairs]
        pieces.sort(key=lambda found: found[0])
        firsts, repeats = _firsts_and_repeats(pieces)
        across = [(one, first) for one, first in repeats if one.rank != first.rank]
        # One index means one example only if ranks hold one data set; each may have a shard of its own.
        labels_tell = len({first.label for first in firsts}) > 1
        same = sum(one.is_like(first, labels_tell) for one, first in across)
        padding = ranks * max(piece.size or 0 for _, _, piece in pieces)  # at most, and only in the last batches
        early = sum(one.step < pieces[-1][0] for one, _ in across)
        beyond_padding = len(across) >= padding or early > ranks
        with_replacement = len(repeats) - len(across) >= ranks
        if across and beyond_padding and same >= NEARLY_ALL * len(across) and not with_replacement:
            text = (
                f"{len(across)} of the {len(firsts) + len(across)} examples in one epoch were repeats of another rank's"
            )
            return Repeats(text, across[0][0].step)
    return None


@dataclass(frozen=True)
class _Example:
    step: int
    rank: int
    input: int | None  # a hash, like the label
    label: int | None

    def is_like(self, other: "_Example", labels_tell: bool) -> bool:
        same_input = self.input is not None and self.input == other.input
        return same_input or (labels_tell and self.label is not None and self.label == other.label)


def _firsts_and_repeats(pieces: list[tuple[int, int, Piece]]) -> tuple[list[_Example], list[tuple[_Example, _Example]]]:
    """Each index's first example, and each later one with that first."""
    firsts: dict[int, _Example] = {}
    repeats = []
    for step, rank, piece in pieces:
        inputs = piece.inputs if len(piece.inputs) == piece.size else []
        for index, row, label in itertools.zip_longest(piece.indices or (), inputs, piece.labels or ()):
            example = _Example(step, rank, row, label)
            if index in firsts:
                repeats.append((example, firsts[index]))
            elif index is not None:
                firsts[index] = example
    return list(firsts.values()), repeats


def _same_rows(updates: Sequence[Update]) -> Difference | None:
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
    return Repeats(f"every rank had the same inputs in {len(same)} of {len(updates)} updates", same[0])


def _rows(updates: Sequence[Update]) -> list[tuple[int, int]]:
    return [(update.step, row) for update in updates for piece in samples.pieces(update) for row in piece.inputs]


def _repeats(rows: list[tuple[int, int]]) -> list[int]:
    """The places of the rows that had come before."""
    first: dict[int, int] = {}
    return [place for place, (_, row) in enumerate(rows) if first.setdefault(row, place) != place]


def _repeated_rows(updates: Sequence[Update], twin: Sequence[Update]) -> Difference | None:
    """Inputs come again, within a stretch in which the twin's hardly do. This needs no indices."""
    own, trusted = _rows(updates), _rows(twin)
    again = _repeats(trusted)
    stretch = min(len(own), next((place for n, place in enumerate(again, 1) if n > FEW + place * SELDOM), len(trusted)))
    repeats = _repeats(own[:stretch])
    padding = len(_rows(updates[:1]))
    # Sampling with replacement repeats by chance. An epoch does not, and at its end everything repeats at once.
    ends_an_epoch = sum(stretch <= place < stretch + A_RUN for place in again) >= min(A_RUN, len(trusted) - stretch)
    least = A_RUN if ends_an_epoch else BEYOND_CHANCE
    if not twin or len(repeats) < OFTEN * stretch or sum(place < stretch - padding for place in repeats) < least:
        return None
    text = f"{len(repeats)} of the first {stretch} inputs had come before, and next to none of the twin's had"
    return MoreRepeats(text, own[repeats[0]][0])


def _repeated_in_an_update(updates: Sequence[Update], twin: Sequence[Update]) -> Difference | None:
    """As when each worker reads the whole stream. The twin then repeats its examples too, but in its next update."""
    pairs = [[samples.inputs(update) for update in pair] for pair in zip(updates, twin, strict=False)]
    counts = [(len(set(own)), len(set(other))) for own, other in pairs if len(own) == len(other) >= LEAST_BATCH]
    fewer = [(own, other) for own, other in counts if own <= ABOUT_HALF * other]
    if len(counts) <= FEW or len(fewer) < MOST * len(counts):
        return None
    text = f"an update holds only {fewer[0][0]} different examples, and the twin's {fewer[0][1]}"
    return MoreRepeats(text, 1)
