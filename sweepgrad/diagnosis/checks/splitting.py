"""Do the micro-batches add up to the whole batch?"""

from collections.abc import Iterator
from dataclasses import dataclass

from sweepgrad.diagnosis import tolerances, wording
from sweepgrad.diagnosis.answers import Answer, Difference, Remark, unknown
from sweepgrad.diagnosis.evidence import Evidence, samples
from sweepgrad.ledger import Epoch, Fed, Replay, Role, Seen, Split

QUESTION = "Whether the objective splits into pieces could not be judged"


@dataclass(frozen=True, kw_only=True)
class BatchNorm(Difference):
    accumulates: bool


class CollatedTogether(Difference):
    """What the collate function makes of an example depends on the others."""


class CarriedState(Difference):
    """A task's forward changes its model."""


@dataclass(frozen=True, kw_only=True)
class NotTheWhole(Difference):
    """A task's micro-batches, each weighted by its count."""

    split: Split


class PartsAreRight(Difference):
    """Each of a script's micro-batches, or each rank's share, is computed as in one process, and their sum is not."""


def differences(evidence: Evidence) -> Iterator[Difference]:
    yield from _batch_norm(evidence)
    if evidence.main and evidence.suspects:
        yield from _parts_are_right(evidence)
    fed = evidence.replays[Role.TWIN].of(Fed) if Role.TWIN in evidence.replays else []
    if any(entry and entry.collate_uses_the_batch for entry in (evidence.split, *fed)):
        text = "under one seed, the collate function gives an example other values when its companions change"
        yield CollatedTogether(text, 1, next((epoch.made_at for epoch in evidence.cell.of(Epoch)), None))
    if (split := evidence.split) is None:
        return
    if (state := split.state) and evidence.carries_state:
        felt = state.felt if state.felt.score > 1 else None
        effect = "from one rank's examples alone"
        if felt and evidence.pieces > evidence.cell.world_size:
            effect = f"which moves the next micro-batch's gradient by {felt.error:.1%}"
        yield CarriedState(f"each forward changes {state.names[0]}, {effect}", split.step, gap=felt)
    elif evidence.split_fails:
        text = f"in {split.precision}, with dropout off, the pieces' gradient is {split.gap.error:.1%} from the whole"
        yield NotTheWhole(f"{text} batch's", split.step, gap=split.gap, split=split)


def _batch_norm(evidence: Evidence) -> Iterator[Difference]:
    """Unless the gradient was the twin's all the same."""
    if evidence.main is None or evidence.agreeing_steps:
        return
    update = evidence.main.updates[0]
    for fact in evidence.cell.facts(Seen.BATCH_NORM):
        if update.window > 1 or (update.ranks > 1 and fact.value != "SyncBatchNorm"):
            text = f"{fact.value} normalises over each micro-batch alone"
            yield BatchNorm(text, 1, fact.site, accumulates=update.window > 1)


def _parts_are_right(evidence: Evidence) -> Iterator[Difference]:
    found, parting = evidence.suspects[0], evidence.parting
    if found.explained or not (parting.same_micro_batches or parting.same_share):
        return
    part, gap = "micro-batch" if parting.same_micro_batches else "rank's share", found.gap
    text = f"each {part} is computed as in one process, yet together they are {wording.share(gap.error)} from "
    text += f"the whole batch's gradient{f' in {gap.tensor}' if gap.tensor else ''}"
    yield PartsAreRight(text, found.step, gap=gap)


def otherwise(evidence: Evidence) -> Answer:
    if evidence.main:
        return _of_a_script(evidence)
    if not evidence.comparisons:
        return Answer("unknown")
    if evidence.pieces == 1 and evidence.split is None:
        return Answer("does not apply", "an update is one batch")
    if fact := evidence.cell.fact(Seen.SPLIT_UNJUDGED):
        text = f"{QUESTION}: {fact.value}. Try a version of the task without that, or a smaller one."
        return unknown("split_unjudged", text, fact.value)
    if evidence.split:
        return _of_a_task(evidence, evidence.split)
    if evidence.first_gradient and evidence.cell.facts(Seen.COLLECTIVES):
        return Answer("agrees", "the first gradient, against the reference's", evidence.first_gradient.gap)
    if evidence.cell.facts(Seen.COLLECTIVES):
        return unknown(
            "collectives_need_reference",
            "The loss talks to other ranks, so only the reference's gradient can show whether it splits, and there "
            "was none to compare with. Use a batch that fits in one process.",
        )
    return unknown("split_unjudged", f"{QUESTION}: no split check was recorded. Run the cell again in a new folder.")


def _of_a_script(evidence: Evidence) -> Answer:
    if evidence.pieces == 1:
        return Answer("does not apply", "an update is one batch")
    agreeing = [found for found in evidence.comparisons if found.outcome == "agrees"]
    if not agreeing or evidence.differing:
        return Answer("unknown")
    if not any(samples.vary(found.update) for found in agreeing):
        text = f"{QUESTION}: all examples or all micro-batches of an update were the same. Use varied ones."
        return unknown("examples_alike", text)
    order = evidence.exact.first(Replay) if evidence.exact else None
    unjudged = []
    if order and order.passes and order.at_the_model:
        text = (
            "What the script does at random between its DataLoader and the model, such as mixup, in each micro-batch."
        )
        unjudged.append(Remark("before_the_model", text))
    return Answer(
        "agrees",
        "as in the other command" if evidence.against else "the twin took the same examples as one batch",
        agreeing[0].whole,
        unjudged=unjudged,
    )


def _of_a_task(evidence: Evidence, split: Split) -> Answer:
    if not split.repeatable:
        text = f"{QUESTION}: the loss draws random numbers that could not be held still. Turn them off."
        return unknown("split_is_random", text)
    if split.gap.score > 1:
        text = (
            f"{QUESTION}: the pieces are {split.gap.error:.1g} from the whole batch, which fp32 rounding at a kink "
            "could explain. Let the task run in float64: give its constants the batch's dtype."
        )
        return unknown("split_within_rounding", text, gap=split.gap)
    if split.gap.tolerance > tolerances.KINK_IN_A_TASK:
        text = (
            f"{QUESTION}: rounding would hide an error of {split.gap.tolerance:.0%}. Let the task run in float64: give "
            "its inputs and constants the weights' dtype."
        )
        return unknown("split_too_coarse", text, gap=split.gap)
    text = f"The whole batch did not run at once, so the split check took {split.examples} examples at a time."
    unjudged = [] if split.whole_update else [Remark("split_of_a_part", text)]
    return Answer("agrees", f"{split.examples} examples, in {split.precision}", split.gap, unjudged=unjudged)
