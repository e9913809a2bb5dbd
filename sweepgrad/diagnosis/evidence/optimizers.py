"""A script with several optimizers is judged once for each. This makes its ledger read as if it had only that one.

Every backward is in every optimizer's rows. Those that do not reach its parameters are taken out, as is what another
optimizer's loss left there and the script then cleared. What remains of each micro-batch becomes one backward.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from sweepgrad.ledger import Backward, Clip, Fact, Ledger, Mark, Parameters, Piece, Printed, Row, Seen, Term

Event = Backward | Clip | Mark
ORDINALS = ("first", "second", "third", "fourth", "fifth", "sixth", "seventh", "eighth")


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
    last = {(row.optimizer, backward.site) for row in ledger.of(Row) for backward in _reaching(row)[-1:]}
    their_sites = {site for _, site in last if (number, site) not in last}
    return Ledger(
        (replace(e, events=_events(e, others, their_sites)) if isinstance(e, Row) else e for e in rank if belongs(e))
        for rank in ledger.ranks
    )


def first(ledger: Ledger) -> Ledger:
    among = stepped(ledger)
    return only(ledger, among[0], among) if among else ledger


def names(ledger: Ledger) -> dict[int, str]:
    """By number. Two that were built alike on one line are told apart by the order in which they were."""
    found = {}
    for fact in sorted(ledger.facts(Seen.OPTIMIZER), key=lambda fact: fact.optimizer or 0):
        kind = fact.value
        found[fact.optimizer or 0] = f"{kind} of {fact.site.partition(' > ')[0]}" if fact.site else kind
    every = list(found.values())
    return {
        number: f"the {name}" if every.count(name) == 1 else f"the {ORDINALS[every[:place].count(name)]} {name}"
        for place, (number, name) in enumerate(found.items())
    }


def replays_of(replays: Mapping[str, Ledger], number: int, among: Sequence[int]) -> dict[str, Ledger]:
    """Those that followed this optimizer, under their plain names."""
    suffix = f".{number}" if len(among) > 1 else ""
    own = {name.removesuffix(suffix): ledger for name, ledger in replays.items() if name.endswith(suffix)}
    return {name: only(ledger, number, among) for name, ledger in own.items()}


def _reaching(row: Row) -> list[Backward]:
    return [backward for backward in row.backwards if row.optimizer in (backward.reaches or [row.optimizer])]


def _events(row: Row, others: set[int], their_sites: set[str | None]) -> list[Event]:
    """`their_sites`: where the last backward before another optimizer's step is, and never before this one's."""
    reaching = _reaching(row)

    def is_anothers(backward: Backward) -> bool:
        other_loss = backward.site in their_sites or backward.outline != reaching[-1].outline
        return other_loss and bool(others.intersection(backward.reaches or ()))

    from_a_loader = any(_loaded(backward) for backward in reaching if not is_anothers(backward))
    batches: list[list[Piece]] = []  # that the loader has given
    open_: list[Backward] = []  # of the micro-batch in progress
    waiting: list[Event] = []  # what came after its first backward
    done: list[Event] = []

    def close() -> None:
        if open_:
            done.append(
                _joined(open_, batches[-1] if from_a_loader and batches else [], list(filter(is_anothers, open_)))
            )
        done.extend(waiting)
        open_.clear()
        waiting.clear()

    for place, event in enumerate(row.events):
        if not isinstance(event, Backward):
            waiting.append(event)
            continue
        own_so_far = not all(map(is_anothers, open_))
        if (loaded := _loaded(event)) and not (batches and _same_batch(loaded[0], batches[-1][0])):
            if batches or own_so_far:
                close()
            batches.append(loaded)
        later = [other for other in row.events[place + 1 :] if isinstance(other, Backward)]
        if not any(event is other for other in reaching):
            continue
        if is_anothers(event) and any(not other.before.any() for other in later):
            continue
        cleared = bool(open_) and open_[-1].after.any() and not event.before.any()
        if not open_ or cleared or any(isinstance(e, Clip) for e in waiting) or (own_so_far and not from_a_loader):
            close()
        open_.append(event)
    close()
    return done if from_a_loader else _with_batches(done, batches)


def _with_batches(events: list[Event], batches: list[list[Piece]]) -> list[Event]:
    """A generator's input is noise, and a critic's may be real and fake rows joined. If there is one such input for
    each of the loader's batches, and its size follows theirs, the batches are counted in its place.
    """
    backwards = [event for event in events if isinstance(event, Backward)]
    pairs = list(zip(backwards, batches, strict=False))
    sizes = {piece.shape[0] / (batch[0].size or 1) for own, batch in pairs for piece in own.pieces}
    if len(backwards) == len(batches) and len(sizes) <= 1 and all(size.is_integer() for size in sizes):
        for backward, batch in pairs:
            backward.pieces = [replace(batch[0], inputs=backward.pieces[0].inputs)] if backward.pieces else batch
    return events


def _loaded(backward: Backward) -> list[Piece]:
    return [piece for piece in backward.pieces if piece.epoch is not None]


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
