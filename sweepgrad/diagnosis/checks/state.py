"""Do buffers and copies of the model change as they do in one process?"""

from collections.abc import Iterator
from dataclasses import dataclass

from sweepgrad.diagnosis import tolerances, wording
from sweepgrad.diagnosis.answers import OWN_REFERENCE, Answer, Difference, Remark, blind_spot
from sweepgrad.diagnosis.evidence import Course, Evidence, samples
from sweepgrad.diagnosis.evidence.compare import Compared
from sweepgrad.diagnosis.evidence.sketches import length
from sweepgrad.diagnosis.evidence.update import Update
from sweepgrad.ledger import Held, Ledger, Seen


class FrozenByRank(Difference):
    pass


class InEvalMode(Difference):
    pass


@dataclass(frozen=True, kw_only=True)
class OtherState(Difference):
    buffer: bool  # and not a copy of the model


@dataclass(frozen=True, kw_only=True)
class LostWrite(Difference):
    in_a_forward: bool


def differences(evidence: Evidence) -> Iterator[Difference]:
    if evidence.main:
        yield from _frozen_weights(evidence.main.ledger)
    for course in evidence.courses:
        yield from _modes(evidence.courses[0], course)
    if moved := next((found for found in evidence.state or () if found.out), None):
        yield _moved_otherwise(evidence, moved)
    for fact in evidence.cell.facts(Seen.WRITE_LOST):
        step, name = fact.value
        text = "other values were assigned to a DTensor's .data, and it kept its old ones"
        if name:
            text = f"the forward changed {name}, but only in the gathered copy, which FSDP then throws away"
        yield LostWrite(text, step, fact.site, in_a_forward=bool(name))


def _moved_otherwise(evidence: Evidence, found: Compared) -> Difference:
    worst = max(found.out, key=lambda part: part.gap.score)
    ratio = length(found.got[worst.place]) / (length(found.expected[worst.place]) or worst.size)
    text = f"given the same weights and examples, {wording.listed([part.name for part in found.out])} "
    if abs(ratio - 1) < tolerances.STATE:
        text += f"moved otherwise than in {evidence.twin}"
    else:
        text += f"had moved {ratio:.3g} times as far as in {evidence.twin} by update {found.step}"
    held = evidence.exact.of(Held) if evidence.exact else []
    buffer = any(
        is_one for own in held for name, is_one in zip(own.names, own.buffers, strict=True) if name == worst.name
    )
    site = evidence.site(Seen.STATE_CHANGED) or (None if buffer else evidence.courses[0].updates[0].rows[0].site)
    return OtherState(text, found.step, site, worst.gap, buffer=buffer)


def _frozen_weights(ledger: Ledger) -> Iterator[Difference]:
    """DDP copies rank 0's to all, but not those of a second model that lies outside it."""
    ranks = [Ledger([entries]).facts(Seen.FROZEN) for entries in ledger.ranks]
    for facts in zip(*ranks, strict=False):
        kinds, hashes = ({fact.value[place] for fact in facts} for place in (0, 1))
        if len(kinds) == 1 and len(hashes) > 1:
            yield FrozenByRank(f"the frozen weights of {kinds.pop()} are not the same on all ranks", 1, facts[0].site)


def _modes(main: Course, course: Course) -> Iterator[Difference]:
    """The mode matters only to a model that draws random numbers or normalises over its batch."""
    first = (*main.updates[:2], *main.twin_updates[:2])
    draws = any(piece.random_state for update in first for piece in samples.pieces(update))
    if not (draws or any(ledger and ledger.fact(Seen.BATCH_NORM) for ledger in (main.ledger, main.twin))):
        return
    twin_trains = {tuple(mode) for update in course.twin_updates for mode in _in_eval_mode(update, 0)} == {()}
    for update in course.updates:
        modes = [next(iter(_in_eval_mode(update, rank)), None) for rank in range(update.ranks)]
        for rank, mode in enumerate(modes):
            if mode and ([] in modes or twin_trains):
                text = f"rank {rank} trained {wording.listed(mode)} in eval mode in update {update.step}"
                text += f", and {'another rank' if [] in modes else 'the twin'} did not"
                yield InEvalMode(text, update.step, update.backward_site)
                return


def _in_eval_mode(update: Update, rank: int) -> list[list[str]]:
    return [piece.in_eval_mode for piece in samples.pieces(update, rank) if piece.in_eval_mode is not None]


def otherwise(evidence: Evidence) -> Answer:
    if not evidence.main:
        return Answer("does not apply", "for a task, it is part of the splitting check")
    if evidence.own_reference:
        return OWN_REFERENCE
    if evidence.state is None and not evidence.comparisons:
        return Answer("unknown", required=False)
    if evidence.state is None:
        text = f"Buffers and averaged copies of the model: {evidence.twin} did not follow from the first update on."
        return blind_spot("state_unseen", text)
    unjudged = []
    if evidence.exact and any(held.sharded for held in evidence.exact.of(Held)):
        unjudged = [Remark("state_sharded", "Sharded weights that no optimizer steps, such as an averaged copy's.")]
    held = evidence.exact.first(Held) if evidence.exact else None
    compared = {part.name for found in evidence.state for part in found.parts}
    if names := [name for name in held.names if name not in compared] if held else []:
        text = f"How {wording.listed(names)} may change: {evidence.twin} has none that starts with the same values."
        unjudged.append(Remark("state_unmatched", text))
    if not evidence.state:
        return Answer("agrees", "no buffer or copy of the model was found to compare", unjudged=unjudged)
    moved = [part.gap for found in evidence.state for part in found.parts if part.gap.tolerance < tolerances.BLIND]
    worst = max(moved, key=lambda gap: gap.score, default=None)
    return Answer("agrees", f"{len(evidence.state[-1].parts)} tensors beside the parameters", worst, unjudged=unjudged)
