"""Something beside the optimizer's parameters differs between ranks or from the reference's: buffers, an averaged copy
of the model, train or eval mode.
"""

from collections.abc import Iterator

from sweepgrad.diagnosis import tolerances, wording
from sweepgrad.diagnosis.evidence import Course, Evidence, samples, state
from sweepgrad.diagnosis.evidence.update import Update
from sweepgrad.diagnosis.verdict import Cause, Finding
from sweepgrad.ledger import Ledger, Seen

# Other weights or other activations leave other state behind.
UPSTREAM = ("effective_batch", "batch_dependent", "ranks_not_synced", "uneven_window")


def find(evidence: Evidence) -> Iterator[Finding]:
    for course in evidence.courses[:1]:
        yield from _frozen_weights(course.ledger)
    for course in evidence.courses:
        yield from _modes(evidence.courses[0], course)
    if apart := [found for found in evidence.state or () if found.gap.score > 1]:
        first = max((found for found in apart if found.step == apart[0].step), key=lambda found: found.gap.score)
        names = [found.name for found in apart if found.step == first.step]
        text = f"given the same weights and examples, {wording.listed(names)} "
        text += f"had moved {first.moved:.3g} times as far as in the twin by update {first.step}"
        if abs(first.moved - 1) < tolerances.STATE:
            text = f"given the same weights and examples, {wording.listed(names)} moved otherwise than in the twin"
        fix = "Update this copy once for each optimizer step, right after it, and not for each micro-batch."
        site = evidence.site(Seen.STATE_CHANGED)
        if not first.buffer:
            site = site or evidence.courses[0].updates[0].rows[0].site
        yield Finding(text, first.step, site, "" if first.buffer else fix, first.gap, UPSTREAM)
    if gap := state.changed_before_the_step(evidence.replays):
        text = "something other than the optimizer changes the weights during an update, otherwise than in the twin"
        fix = (
            "Change them once for each update, after the optimizer's step and alike on every rank. A forward may do "
            "it too, as an Embedding with max_norm does."
        )
        yield Finding(text, 1, fix=fix, gap=gap)


def _frozen_weights(ledger: Ledger) -> Iterator[Finding]:
    """DDP copies rank 0's to all, but not those of a second model that lies outside it."""
    ranks = [Ledger([entries]).facts(Seen.FROZEN) for entries in ledger.ranks]
    for facts in zip(*ranks, strict=False):
        if len({fact.value[0] for fact in facts}) == 1 < len({fact.value[1] for fact in facts}):
            text = f"the frozen weights of {facts[0].value[0]} are not the same on all ranks"
            fix = "Build it under one seed on all ranks, load it from one file, or broadcast rank 0's weights."
            yield Finding(text, 1, facts[0].site, fix, unless=("ranks_not_synced",))


def _modes(main: Course, course: Course) -> Iterator[Finding]:
    """The mode matters only to a model that draws random numbers or normalises over its batch."""
    runs = [run for run in (main.updates, main.twin_updates) if run]
    draws = any(piece.random_state for run in runs for update in run[:2] for piece in samples.pieces(update))
    if not (draws or any(ledger and ledger.facts(Seen.BATCH_NORM) for ledger in (main.ledger, main.twin))):
        return
    fix = "Call model.train() on every rank after an evaluation, before training goes on."
    meant = {tuple(mode) for update in course.twin_updates for mode in _in_eval_mode(update, 0)}
    for update in course.updates:
        modes = [next(iter(_in_eval_mode(update, rank)), None) for rank in range(update.ranks)]
        for rank, mode in enumerate(modes):
            others = "another rank" if mode and [] in modes else "the twin" if mode and meant == {()} else None
            if mode and others:
                text = f"rank {rank} trained {wording.listed(mode)} in eval mode in update {update.step}"
                text += f", and {others} did not"
                yield Finding(text, update.step, update.backward_site, fix)
                return


def _in_eval_mode(update: Update, rank: int) -> list[list[str]]:
    return [piece.in_eval_mode for piece in samples.pieces(update, rank) if piece.in_eval_mode is not None]


CAUSE = Cause(
    id="state_differs",
    kind="bug",
    check="state",
    symptom="The averaged model or an evaluation is worse, though the training loss is the same.",
    meaning=__doc__,
    fix="Change this state once for each optimizer step, and from all ranks' examples. If a forward "
    "changes it by design, as spectral norm does, it follows the number of micro-batches.",
    find=find,
)
