"""Where a script's updates begin and end. A window is the micro-batches of one update."""

from collections.abc import Sequence
from dataclasses import replace

from sweepgrad.diagnosis.evidence import samples
from sweepgrad.diagnosis.evidence.update import Update, last_clearing
from sweepgrad.ledger import Ledger, Row


def usual(updates: Sequence[Update]) -> int:
    return samples.typical([update.window for update in updates])


def _kept_part(row: Row) -> Row:
    lost = last_clearing(row)
    if not 0 < lost < len(row.backwards):
        return row
    start = next(i for i, event in enumerate(row.events) if event is row.backwards[lost])
    return replace(row, events=row.events[start:])


def _other_batch(row: Row) -> bool:
    """What was thrown away came from another batch of the loader than what was kept."""
    batches = [[piece.indices for piece in backward.pieces] for backward in row.backwards]
    lost, kept = batches[0], batches[last_clearing(row)]
    return bool(lost and kept and lost[0] and kept[0]) and lost != kept


def accumulates_alike(updates: Sequence[Update], twin: Sequence[Update]) -> bool:
    distinct = len({tuple(piece.inputs) for piece in samples.pieces(twin[0])})
    return usual(updates) == usual(twin) > 1 and distinct > 1


def updates_of(ledger: Ledger | None, twin: Ledger | None = None) -> list[Update]:
    """Without `twin`, the ledger is taken as its own."""
    updates = [Update(rows) for rows in ledger.across(Row)] if ledger else []
    return _without_meant_drops(updates, [Update(rows) for rows in twin.across(Row)] if twin else updates)


def _without_meant_drops(updates: Sequence[Update], twin: Sequence[Update]) -> list[Update]:
    """A backward that one process also throws away is meant to go: a trial before training, or SAM's first."""
    kept = []
    for place, update in enumerate(updates):
        model = twin[min(place, len(twin) - 1)].rows[0] if twin else None
        trial = place == 0 and len(updates) > 2 and not any(last_clearing(u.rows[0]) for u in updates[1:])
        meant = trial or (model is not None and _kept_part(model) is not model and not _other_batch(model))
        # Left over from an epoch, where the twin's drop_last leaves out the same examples.
        meant = meant or (is_left_over_from_an_epoch(update) and _begins_an_epoch(twin, place))
        kept.append(Update(tuple(map(_kept_part, update.rows))) if meant else update)
    return kept


def epochs_of(update: Update) -> list[int]:
    return [piece.epoch for piece in samples.pieces(update, 0) if piece.epoch is not None]


def _begins_an_epoch(run: Sequence[Update], place: int) -> bool:
    epochs = [epochs_of(update) for update in run[max(0, place - 1) : place + 1]]
    return len(epochs) == 2 and all(epochs) and epochs[0][-1] != epochs[1][0]


def is_left_over_from_an_epoch(update: Update) -> bool:
    """The backwards that were cleared all belong to the epoch before."""
    lost, epochs = last_clearing(update.rows[0]), epochs_of(update)
    return (
        len(epochs) == update.window
        and 0 < lost < len(epochs)
        and epochs[lost - 1] != epochs[lost]
        and lost < update.window - 1
    )
