"""A script with several optimizers is judged once for each. This makes its ledger read as if it had only that one.

Every backward is in every optimizer's rows. Those that do not reach its parameters are taken out, as is what another
optimizer's loss left there and the script then cleared. What remains of each micro-batch becomes one backward.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from sweepgrad.ledger import Backward, Clip, Fact, Ledger, Mark, Parameters, Piece, Printed, Row, Seen, Term

Event = Backward | Clip | Mark


def stepped(ledger: Ledger) -> list[int]:
    """Their numbers, in the order in which they first stepped."""
    return list(dict.fromkeys(row.optimizer for row in ledger.of(Row)))


def only(ledger: Ledger, number: int, among: Sequence[int]) -> Ledger:
    """A printed number is left with the first."""
    if len(among) < 2:
        return ledger

    def belongs(entry: Any) -> bool:
        if isinstance(entry, Row | Parameters):
            return entry.optimizer == number
        if isinstance(entry, Fact) and entry.optimizer is not None:
            return entry.optimizer == number
        printed = isinstance(entry, Printed) or (isinstance(entry, Fact) and entry.name == Seen.WATCH)
        return number == among[0] or not printed

    others = set(among) - {number}
    return Ledger(
        (replace(e, events=list(_events(e, others))) if isinstance(e, Row) else e for e in rank if belongs(e))
        for rank in ledger.ranks
    )


def first(ledger: Ledger) -> Ledger:
    among = stepped(ledger)
    return only(ledger, among[0], among) if among else ledger


def name(ledger: Ledger) -> str:
    """Of the one that is left in this ledger."""
    fact = next(iter(ledger.facts(Seen.OPTIMIZER)), None)
    kind, site = (fact.value.partition(" ")[0], fact.site) if fact else ("optimizer", None)
    return f"the {kind} of {site.partition(' > ')[0]}" if site else f"the {kind}"


def replays_of(replays: Mapping[str, Ledger], number: int, among: Sequence[int]) -> dict[str, Ledger]:
    """Those that followed this optimizer, under their plain names."""
    suffix = f".{number}" if len(among) > 1 else ""
    own = {name.removesuffix(suffix): ledger for name, ledger in replays.items() if name.endswith(suffix)}
    return {name: only(ledger, number, among) for name, ledger in own.items()}


def _events(row: Row, others: set[int]) -> Iterator[Event]:
    backwards = [event for event in row.events if isinstance(event, Backward)]
    reaching = [backward for backward in backwards if row.optimizer in (backward.reaches or [row.optimizer])]
    from_a_loader = any(piece.epoch is not None for backward in backwards for piece in backward.pieces)
    batch: list[Piece] = []  # that the loader last gave
    open_: list[Backward] = []  # of the micro-batch in progress
    waiting: list[Event] = []  # what came after its first backward

    def is_anothers(backward: Backward) -> bool:
        return bool(others.intersection(backward.reaches or ())) and backward.outline != reaching[-1].outline

    def close() -> list[Event]:
        done = [_joined(open_, batch, [b for b in open_ if is_anothers(b)]), *waiting] if open_ else [*waiting]
        open_.clear()
        waiting.clear()
        return done

    for event in row.events:
        if not isinstance(event, Backward):
            waiting.append(event)
            continue
        loaded = [piece for piece in event.pieces if piece.epoch is not None]
        own_so_far = not all(map(is_anothers, open_))
        if loaded and not (batch and _same_batch(loaded[0], batch[0])):
            yield from close() if batch or own_so_far else ()
            batch = loaded
        later = backwards[next(n for n, other in enumerate(backwards) if other is event) + 1 :]
        if not any(event is other for other in reaching):
            continue
        if is_anothers(event) and any(not other.before.any() for other in later):
            continue
        cleared = bool(open_) and open_[-1].after.any() and not event.before.any()
        if not open_ or cleared or any(isinstance(e, Clip) for e in waiting) or (own_so_far and not from_a_loader):
            yield from close()
        open_.append(event)
    yield from close()


def _same_batch(piece: Piece, other: Piece) -> bool:
    return (piece.epoch, piece.indices, piece.contents) == (other.epoch, other.indices, other.contents)


def _joined(backwards: list[Backward], batch: list[Piece], anothers: list[Backward]) -> Backward:
    own = [backward for backward in backwards if not any(backward is other for other in anothers)]
    last, calls = (own or backwards)[-1], Counter[str]()
    terms: list[Term] = []
    for term in (term for backward in own or backwards for term in backward.terms):
        name = term.key.partition(" ")[0]
        calls[name] += 1
        terms.append(replace(term, key=name if calls[name] == 1 else f"{name} #{calls[name]}"))
    return replace(
        last,
        before=backwards[0].before,
        own=np.sum([backward.own * (last.scale / backward.scale) for backward in backwards], axis=0),
        after=backwards[-1].after,
        terms=terms,
        pieces=batch or last.pieces,
        loss=sum(backward.loss or 0.0 for backward in own or backwards),
        anothers_site=anothers[0].site if own and anothers else None,
    )
