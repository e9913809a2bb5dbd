"""Do the micro-batches add up to the whole batch?"""

from sweepgrad.diagnosis import tolerances
from sweepgrad.diagnosis.evidence import Evidence, samples
from sweepgrad.diagnosis.verdict import Answer, Remark, unknown
from sweepgrad.ledger import Replay, Seen, Split

QUESTION = "Whether the objective splits into pieces could not be judged"


def check(evidence: Evidence) -> Answer:
    if evidence.courses:
        return _of_a_script(evidence)
    if not evidence.comparisons:
        return Answer("unknown")
    if evidence.pieces == 1 and evidence.split is None:
        return Answer("does not apply", "an update is one batch")
    for fact in evidence.cell.facts(Seen.SPLIT_UNJUDGED):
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
    return Answer("agrees", "the twin took the same examples as one batch", agreeing[0].whole, unjudged=unjudged)


def _of_a_task(evidence: Evidence, split: Split) -> Answer:
    if evidence.split_fails:
        return Answer("differs", f"in {split.precision}", split.gap)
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
