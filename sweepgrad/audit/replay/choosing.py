"""Which of a script's updates its replays compare, from what its main run showed."""

import math
import statistics
from dataclasses import replace

from sweepgrad.diagnosis.evidence import Course, printed, samples
from sweepgrad.ledger import Epoch, Model, Replay, Role, Seen

# Updates are compared one after another from the first: at least FEWEST, and USUAL if time and the disk allow.
FEWEST, USUAL = 3, 20
MOST_SECONDS = 2.0  # that the main run took for them
MOST_BYTES = 2**30  # of weights and gradients on the tape
# A model with few tensors gets more, until each rank has sketched this many gradients.
CHEAP_SKETCHES = 1200
BYTES_OF_A_WEIGHT = 8  # with its gradient


def first_order(main: Course, shorten: bool) -> Replay:
    """`shorten`: it may cut the middle out of a long epoch."""
    ledger, updates = main.ledger, main.updates
    from_a_loader = all(piece.epoch is not None for piece in samples.pieces(updates[0]))
    passes = ledger.of(Epoch) if from_a_loader else []
    firsts = (min(filter(None, printed.by_step(ledger, name)), default=0) for name in printed.names(ledger))
    watched = max(firsts, default=0)
    compared = _updates_to_compare(main)
    order = Replay(
        Role.EXACT,
        max(*compared, watched),
        compared,
        watched_until=watched,
        passes=[epoch.number for epoch in passes],
        at_the_model=not passes,
        ranks=ledger.processes,
        ranks_differ=not all(update.synced for update in updates),
        by_hand=updates[0].by_hand,
        window=main.window,
        dataset_size=passes[0].dataset_size if passes else None,
    )
    if shorten and len(passes) == 1 and passes[0].batches and not ledger.fact(Seen.ENDED):
        return _shortened(order, main, passes[0].batches)
    return order


def _shortened(order: Replay, main: Course, batches: int) -> Replay:
    """The run stopped in its first epoch. The replay's ends just after the last update that it would compare anyway."""
    whole, rest = divmod(batches, main.window)
    one_batch_each = len(samples.epochs(main.updates, 0)[0]) == sum(len(u.backwards[0]) for u in main.updates)
    kept = max(FEWEST, *order.compared)
    if not one_batch_each or whole <= max(kept, len(main.updates) - 1):
        return order
    end = kept + bool(rest)
    compared = sorted({*order.compared, *range(max(order.compared), end + 2)})
    watched = end + 2 if main.ledger.fact(Seen.WATCH) else 0
    return replace(order, steps=end + 2, compared=compared, watched_until=watched, skipped_updates=whole - kept)


def without_the_loader(order: Replay) -> Replay:
    compared = order.compared[:FEWEST] if order.skipped_updates else order.compared
    watched = 0 if order.skipped_updates else order.watched_until
    order = replace(order, compared=compared, watched_until=watched, steps=max(*compared, watched))
    return replace(order, passes=[], at_the_model=True, skipped_updates=0, counts_on=False, dataset_size=None)


def _updates_to_compare(main: Course) -> list[int]:
    """The first ones, and those in which something new happens. Where it is affordable, all between them too."""
    special, affordable = _special_updates(main), _affordable(main)
    model = main.ledger.first(Model)
    cheap = CHEAP_SKETCHES // max(1, len(model.names) * main.window) if model else 0
    consecutive = min(max([USUAL, cheap, *special]), affordable, len(main.updates))
    return sorted({*range(1, consecutive + 1), *special})


def _affordable(main: Course) -> int:
    seconds = [update.rows[0].seconds for update in main.updates if update.rows[0].seconds]
    model = main.ledger.first(Model)
    weights = sum(map(math.prod, model.shapes)) if model else 0
    copies = 1 if all(update.synced for update in main.updates) else main.ledger.world_size
    by_time = MOST_SECONDS / statistics.median(seconds) if seconds else math.inf
    return int(max(FEWEST, min(by_time, MOST_BYTES / max(1, BYTES_OF_A_WEIGHT * weights * copies))))


def _special_updates(main: Course) -> list[int]:
    """The first that is uneven, the first whose loss has other operations, and the second epoch's first."""
    updates = main.updates
    size = samples.typical([samples.examples(update) for update in updates])
    uneven = [u.step for u in updates if u.window != main.window or samples.examples(u) != size]
    outlines = {update.step: update.backwards[0][0].outline for update in updates if update.backwards[0]}
    known = [outline for step, outline in outlines.items() if step <= FEWEST]
    changed = [step for step, outline in outlines.items() if outline not in known]
    next_epoch = [pairs[0][0] for pairs in samples.epochs(updates, 0)[1:]]
    return [steps[0] for steps in (uneven, changed, next_epoch) if steps]
