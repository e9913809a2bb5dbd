"""Causes in which examples a script's updates hold."""

import itertools
import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence

from sweepgrad.diagnosis.update import Update
from sweepgrad.diagnosis.verdict import Cause
from sweepgrad.diagnosis.weighting import weightings
from sweepgrad.ledger import Epoch, Ledger, Piece


def typical(numbers: Sequence[int]) -> int:
    return max(statistics.multimode(numbers))


def pieces(update: Update, rank: int | None = None) -> list[Piece]:
    ranks = update.backwards if rank is None else [update.backwards[rank]]
    return [piece for backwards in ranks for backward in backwards for piece in backward.pieces]


def examples(update: Update, axis: int = 0) -> int:
    def size(piece: Piece) -> int:
        one_row = axis and piece.size == 1 and not piece.indices  # A collator has joined a stream's examples.
        return piece.shape[min(axis, len(piece.shape) - 1)] if one_row or not piece.size else piece.size

    return sum(map(size, pieces(update)))


def epochs(updates: Sequence[Update], rank: int) -> list[list[tuple[int, Piece]]]:
    """A rank's (step, piece) pairs, for each pass over a DataLoader."""
    found: dict[int, list[tuple[int, Piece]]] = defaultdict(list)
    for update in updates:
        for piece in pieces(update, rank):
            if piece.epoch is not None:
                found[piece.epoch].append((update.step, piece))
    return list(found.values())


def same_examples(update: Update, twin: Update, trust_indices: bool) -> bool:
    """By content; or by index where only the padding differs, and the loader gives an example the same each time."""
    own, other = pieces(update), pieces(twin)
    if not own or not other:
        return False
    if Counter(row for piece in own for row in piece.inputs) == Counter(row for piece in other for row in piece.inputs):
        return True
    padded_otherwise = any(piece.shape[1:] != other[0].shape[1:] for piece in own)
    if not (trust_indices and padded_otherwise and all(piece.indices for piece in own + other)):
        return False
    return Counter(i for piece in own for i in piece.indices or ()) == Counter(
        i for p in other for i in p.indices or ()
    )


def effective_batch(updates: Sequence[Update], twin: Sequence[Update]) -> Cause | None:
    own, other = pieces(updates[0]), pieces(twin[0])
    if not own or not other:
        return None
    # Without a DataLoader to say so, the batch lies along the axis that the layout changed. Some put time first.
    axis = int(own[0].shape[0] == other[0].shape[0] and own[0].shape[1:2] != other[0].shape[1:2])
    sizes, meant = ([examples(update, axis) for update in run] for run in (updates, twin))
    if len(set(meant)) > 3:  # Batches of varying size, such as by a token budget.
        size, trusted = round(statistics.fmean(sizes)), round(statistics.fmean(meant))
        if abs(size - trusted) < 0.25 * trusted:
            return None
    elif (size := typical(sizes)) == (trusted := typical(meant)):
        return None
    if _losses_count_alike(updates, twin, size / trusted):
        return None
    ranks, window = updates[0].ranks, typical([update.window for update in updates])
    layout = f"{ranks} rank{'s' * (ranks > 1)} x {window} micro-batch{'es' * (window > 1)} of {size / ranks / window:g}"
    evidence = f"an update holds {size} examples ({layout}), and the twin's {trusted}"
    fix = "Divide the batch by ranks and accumulation steps only once: {micro_batch} is already each piece's."
    return Cause("effective_batch", evidence, 1, fix=fix if size < trusted else "")


def _losses_count_alike(updates: Sequence[Update], twin: Sequence[Update], ratio: float) -> bool:
    """What looked like an example may be none: every loss is over as many units as the twin's, not `ratio` times."""

    def count(run: Sequence[Update], key: str) -> float:
        return statistics.median(found[key].count for update in run if key in (found := weightings(update)))

    keys = weightings(updates[0]).keys() & weightings(twin[0]).keys()
    counts = [(count(updates, key), count(twin, key)) for key in keys]
    return bool(counts) and all(abs(own - other) < 0.1 * min(1, abs(ratio - 1)) * other for own, other in counts)


def duplicated_samples(updates: Sequence[Update], ledger: Ledger) -> Cause | None:
    return None if updates[0].ranks == 1 else _same_indices(updates, ledger) or _same_rows(updates)


def _same_indices(updates: Sequence[Update], ledger: Ledger) -> Cause | None:
    ranks = updates[0].ranks
    for per_rank in zip(*(epochs(updates, rank) for rank in range(ranks)), strict=False):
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
            evidence = f"{len(repeats)} of the {total} examples in one epoch were repeats of another rank's"
            return Cause("duplicated_samples", evidence, repeats[0][0], getattr(ledger.first(Epoch), "site", None))
    return None


def _same_rows(updates: Sequence[Update]) -> Cause | None:
    """With no indices, or with sampling with replacement: ranks get the very same inputs, update after update."""
    same = []
    for update in updates:
        rows = [[row for piece in pieces(update, rank) for row in piece.inputs] for rank in range(update.ranks)]
        labels = [
            [label for piece in pieces(update, rank) for label in piece.labels or ()] for rank in range(update.ranks)
        ]
        own_gradients_agree = all((own == update.own_sums[0]).all() for own in update.own_sums)
        random = any(piece.random_state for piece in pieces(updates[0]))
        if (
            rows[0]
            and rows.count(rows[0]) == update.ranks
            and (own_gradients_agree or (random and labels.count(labels[0]) == update.ranks))
        ):
            same.append(update.step)
    if len(same) <= len(updates) / 2:
        return None
    return Cause(
        "duplicated_samples", f"every rank had the same inputs in {len(same)} of {len(updates)} updates", same[0]
    )


def _rows(updates: Sequence[Update]) -> list[tuple[int, int]]:
    return [(update.step, row) for update in updates for piece in pieces(update) for row in piece.inputs]


def _repeats(rows: list[tuple[int, int]]) -> list[int]:
    """The places of the rows that had come before."""
    first: dict[int, int] = {}
    return [place for place, (_, row) in enumerate(rows) if first.setdefault(row, place) != place]


def repeated_rows(updates: Sequence[Update], twin: Sequence[Update]) -> Cause | None:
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
    evidence = f"{len(repeats)} of the first {stretch} inputs had come before, and next to none of the twin's had"
    fix = "" if updates[0].ranks > 1 else "Fetch a new batch for every micro-batch."
    return Cause("duplicated_samples", evidence, own[repeats[0]][0], fix=fix)


def cycled(updates: Sequence[Update], ledger: Ledger) -> Cause | None:
    """itertools.cycle keeps a loader's first epoch, and gives it again without asking the loader."""
    passes, everything = epochs(updates, 0), [(u.step, piece) for u in updates for piece in pieces(u, 0)]
    if len(passes) != 1 or not ledger.of(Epoch)[0].shuffles or len(passes[0]) < 3:
        return None
    first = [piece.inputs for _, piece in itertools.takewhile(lambda pair: pair[1].epoch is not None, everything)]
    later = [(step, piece) for step, piece in everything[len(first) :] if piece.inputs][: len(first) - 1]
    if len(later) < 2 or [piece.inputs for _, piece in later] != first[: len(later)]:
        return None
    evidence = (
        "the batches of a shuffling loader's first epoch came again in the same order, without a new pass over it"
    )
    fix = "Loop over the DataLoader anew for each epoch: itertools.cycle repeats the first."
    return Cause("same_order_each_epoch", evidence, later[0][0], ledger.of(Epoch)[0].site, fix=fix)


def same_order_each_epoch(updates: Sequence[Update], ledger: Ledger) -> Cause | None:
    passes = {epoch.number: epoch for epoch in ledger.of(Epoch)}
    for first, second in itertools.pairwise(epochs(updates, 0)):
        orders = [[index for _, piece in pairs for index in piece.indices or ()] for pairs in (first, second)]
        shared, epoch = min(map(len, orders)), passes[second[0][1].epoch or 0]
        by_chance = shared * max(1, len(set(orders[0])).bit_length() - 1) < 16  # bits
        if (
            epoch.shuffles
            and not by_chance
            and orders[0][:shared] == orders[1][:shared]
            and first[0][1].labels == second[0][1].labels
        ):
            evidence = "the loader was asked to shuffle, and gave two epochs in a row in the same order"
            return Cause("same_order_each_epoch", evidence, second[0][0], epoch.site)
    return None
