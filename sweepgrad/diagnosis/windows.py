"""Causes in where a script's updates begin and end. A window is the micro-batches of one update."""

from collections.abc import Sequence
from dataclasses import replace

from sweepgrad.diagnosis import flow, samples
from sweepgrad.diagnosis.update import Update
from sweepgrad.diagnosis.verdict import Cause
from sweepgrad.ledger import Ledger, Row


def usual(updates: Sequence[Update]) -> int:
    return samples.typical([update.window for update in updates])


def _kept_part(row: Row) -> Row:
    lost = flow.last_clearing(row)
    if not 0 < lost < len(row.backwards):
        return row
    start = next(i for i, event in enumerate(row.events) if event is row.backwards[lost])
    return replace(row, events=row.events[start:])


def _other_batch(row: Row) -> bool:
    """What was thrown away came from another batch of the loader than what was kept."""
    batches = [[piece.indices for piece in backward.pieces] for backward in row.backwards]
    lost, kept = batches[0], batches[-1]
    return bool(lost and kept and lost[0] and kept[0]) and lost != kept


def accumulates_alike(updates: Sequence[Update], twin: Sequence[Update]) -> bool:
    distinct = len({tuple(piece.inputs) for piece in samples.pieces(twin[0])})
    return usual(updates) == usual(twin) > 1 and distinct > 1


def without_meant_drops(updates: Sequence[Update], twin: Sequence[Update]) -> list[Update]:
    """A backward that one process also throws away is meant to go: a trial before training, an adversarial step."""
    kept = []
    for place, update in enumerate(updates):
        model = twin[min(place, len(twin) - 1)].rows[0] if twin else None
        trial = place == 0 and len(updates) > 2 and not any(flow.last_clearing(u.rows[0]) for u in updates[1:])
        meant = trial or (model is not None and _kept_part(model) is not model and not _other_batch(model))
        # Left over from an epoch, where the twin's drop_last leaves out the same examples.
        meant = meant or (is_left_over_from_an_epoch(update) and _begins_an_epoch(twin, place))
        kept.append(Update(tuple(map(_kept_part, update.rows))) if meant else update)
    return kept


def _epochs_of(update: Update) -> list[int]:
    return [piece.epoch for piece in samples.pieces(update, 0) if piece.epoch is not None]


def _begins_an_epoch(run: Sequence[Update], place: int) -> bool:
    epochs = [_epochs_of(update) for update in run[max(0, place - 1) : place + 1]]
    return len(epochs) == 2 and all(epochs) and epochs[0][-1] != epochs[1][0]


def is_left_over_from_an_epoch(update: Update) -> bool:
    """The backwards that were cleared all belong to the epoch before."""
    lost, epochs = flow.last_clearing(update.rows[0]), _epochs_of(update)
    return (
        len(epochs) == update.window
        and 0 < lost < len(epochs)
        and epochs[lost - 1] != epochs[lost]
        and lost < update.window - 1
    )


def uneven_window(
    updates: Sequence[Update], ledger: Ledger, twin: Sequence[Update], twin_ledger: Ledger | None
) -> Cause | None:
    if len({update.window for update in twin}) > 1:
        return None  # The script varies its window on purpose.
    full = usual(updates)
    for place, update in enumerate(updates):
        site, epochs = update.rows[0].site, _epochs_of(update)
        if is_left_over_from_an_epoch(update):
            lost = flow.last_clearing(update.rows[0])
            return Cause(
                "uneven_window", f"an epoch's last {lost} micro-batches were cleared without a step", update.step, site
            )
        if update.window > full and (len(set(epochs)) > 1 or not epochs) and (twin or epochs):
            evidence = (
                f"update {update.step} holds {update.window} micro-batches, not {full}: the epoch before left some over"
            )
            return Cause("uneven_window", evidence, update.step, site)
        if 0 < update.window < full and _comes_early(place, updates, twin):
            return Cause(
                "uneven_window",
                f"update {update.step} came after {update.window} of {full} micro-batches",
                update.step,
                site,
            )
    twin_ends_alike = twin_ledger and (twin_ledger.facts("left_over") or len(twin) == len(updates))
    if (left := ledger.facts("left_over")) and full > 1 and not twin_ends_alike:
        evidence = f"the script's last {left[0].value} micro-batches never reached a step"
        return Cause("uneven_window", evidence, updates[-1].step, updates[-1].rows[0].site)
    return _never_used(updates, ledger, twin, twin_ledger) if twin_ledger and full > 1 else None


def _comes_early(place: int, updates: Sequence[Update], twin: Sequence[Update]) -> bool:
    if place == len(updates) - 1:
        return False
    now, following = _epochs_of(updates[place]), _epochs_of(updates[place + 1])
    if now and following:
        return now[-1] == following[0]
    if place < len(twin):  # With no epochs to go by, a short window is right where the twin's batch is short too.
        sizes = [[samples.examples(update) for update in run] for run in (updates, twin)]
        return sizes[1][place] >= samples.typical(sizes[1]) == samples.typical(sizes[0])
    return place == 0


def _never_used(updates: Sequence[Update], ledger: Ledger, twin: Sequence[Update], twin_ledger: Ledger) -> Cause | None:
    def first_epoch(run: Sequence[Update], of: Ledger) -> int | None:
        passes = [samples.epochs(run, rank) for rank in range(run[0].ranks)]
        whole = all(passes) and (len(passes[0]) > 1 or of.facts("ended"))
        return sum(piece.size or 0 for rank in passes for _, piece in rank[0]) if whole else None

    used, meant = first_epoch(updates, ledger), first_epoch(twin, twin_ledger)
    batch = samples.typical([samples.examples(update) for update in updates])
    if (
        used is None
        or meant is None
        or used % batch
        or meant % batch == 0
        or not batch / usual(updates) <= meant - used < batch
    ):
        return None
    evidence = f"an epoch trains on {used} examples, and the twin's on {meant}: the short last window is left out"
    return Cause("uneven_window", evidence, used // batch + 1, updates[0].rows[0].site)
