"""Which examples a script's updates hold."""

import base64
import statistics
import zlib
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from sweepgrad.diagnosis import tolerances
from sweepgrad.diagnosis.evidence.sketches import distance
from sweepgrad.diagnosis.evidence.update import Update
from sweepgrad.ledger import Coverage, Ledger, Piece, Seen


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


def inputs(update: Update) -> list[int]:
    """A hash of each row that went into the model."""
    return [row for piece in pieces(update) for row in piece.inputs]


def vary(update: Update) -> bool:
    """Copies of one example, or of one micro-batch, give the whole batch's gradient even if the loss does not split."""
    owns = [backward.own for backwards in update.backwards for backward in backwards]
    copies = len(owns) > 1 and all(distance(own, owns[0]) < tolerances.ROUNDING for own in owns)
    return len(set(inputs(update))) > 1 and not copies


def picked(coverage: Coverage) -> np.ndarray:
    """Whether each index comes in the epoch."""
    packed = np.frombuffer(zlib.decompress(base64.b64decode(coverage.bitmap)), np.uint8)
    return np.unpackbits(packed, count=coverage.dataset_size)


def covered(ledger: Ledger, size: int) -> tuple[int, int] | None:
    """The examples that all ranks draw in one epoch, and the different ones among them.

    An index means the same on all ranks only if each holds a data set of the whole `size`, and not a shard.
    """
    found = next(iter(ledger.across(Coverage)), None)
    if found is None:
        return None
    bits = list(map(picked, found))
    whole = all(own.dataset_size == size for own in found)
    return sum(own.drawn for own in found), int(np.any(bits, axis=0).sum() if whole else sum(map(np.sum, bits)))


def in_first_epoch(updates: Sequence[Update], ledger: Ledger) -> int | None:
    """The examples that all ranks trained on in it; None if the script was stopped before its end."""
    passes = [epochs(updates, rank) for rank in range(updates[0].ranks)]
    whole = all(passes) and (len(passes[0]) > 1 or ledger.facts(Seen.ENDED))
    return sum(piece.size or 0 for rank in passes for _, piece in rank[0]) if whole else None
