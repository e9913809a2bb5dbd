"""What a task's split check means: a missing count, a sum, or an objective that needs its whole batch."""

import math

from sweepgrad.diagnosis.update import Update, alike
from sweepgrad.diagnosis.verdict import Cause, Verdict
from sweepgrad.ledger import Ledger, Split

KINKS = 1e-2  # In fp32, another batch shape can flip a ReLU and move the gradient by less than this.


def judge(verdict: Verdict, cell: Ledger, update: Update) -> None:
    question = "Whether the objective splits into pieces could not be judged"
    for fact in cell.facts("split_unjudged")[:1]:
        verdict.doubt(
            "split_unjudged",
            f"{question}: {fact.value}. Try a version of the task without that, or a smaller one.",
            about=fact.value,
        )
    split = cell.first(Split)
    if split is None:
        return
    if split.precision != "float64":
        verdict.note(
            "split_in_fp32", "The task did not run in float64, so the split check ran in fp32 against a measured floor."
        )
    if not split.whole_update:
        verdict.leave_unjudged(
            "split_of_a_part",
            f"The whole batch did not run at once, so the split check took {split.examples} examples.",
        )
    if state := _carried_state(split, update):
        verdict.gap = split.state.felt if split.state and split.state.felt.score > 1 else None
        verdict.add(state)
    elif not split.repeatable:
        verdict.doubt(
            "split_is_random", f"{question}: the loss draws random numbers that could not be held still. Turn them off."
        )
    elif split.gap.score <= 1 and split.gap.tolerance > KINKS:
        verdict.doubt(
            "split_too_coarse",
            f"{question}: rounding would hide an error of {split.gap.tolerance:.0%}. Let the task run in float64: give "
            "its inputs and constants the weights' dtype.",
        )
    elif split.gap.score > 1:
        if split.precision != "float64" and split.gap.error < KINKS and not (split.fitted or split.batch_norms):
            verdict.doubt(
                "split_within_rounding",
                f"{question}: the pieces are {split.gap.error:.1g} from the whole batch, which fp32 rounding at a kink "
                "could explain. Let the task run in float64: give its constants the batch's dtype.",
            )
        else:
            verdict.gap = verdict.gap if verdict.gap and verdict.gap.score > 1 else split.gap
            verdict.add(_why_it_does_not_split(split, split.step))


def _carried_state(split: Split, update: Update) -> Cause | None:
    """A forward changes the model. More forwards then give another model, and so do other examples on each rank."""
    state = split.state
    if state is None:
        return None
    felt = state.felt.score > 1
    if felt and update.window > 1:
        effect = f"which moves the next micro-batch's gradient by {state.felt.error:.1%}"
    elif state.from_the_data and update.ranks > 1 and (felt or state.in_the_weights):
        effect = "from one rank's examples alone"
    else:
        return None
    fix = "Change that state once per update and from all ranks' examples, or accept that it follows the micro-batches."
    return Cause("batch_dependent", f"each forward changes {state.names[0]}, {effect}", split.step, fix=fix)


def _why_it_does_not_split(split: Split, step: int) -> Cause:
    if split.fitted and math.isclose(sum(split.fitted), 1, rel_tol=10 * split.gap.tolerance):
        ratios = [fitted / weight for fitted, weight in zip(split.fitted, split.weights, strict=True)]
        evidence = (
            f"the loss is a mean over something other than what was counted: the pieces add up to the whole batch "
            f"only with {min(ratios):.3g} to {max(ratios):.3g} times the weights that they got"
        )
        fix = "Add count= to the Task: a function from a batch to what its mean is over (tokens, or class weights)."
        return Cause("mean_of_means", evidence, step, fix=fix)
    if split.fitted and alike([*split.fitted, 1.0], 1e-3):
        evidence = f"the loss is a sum, not a mean, so its {len(split.fitted)} pieces give a fraction of the gradient"
        return Cause(
            "gradient_scale", evidence, step, fix="Return the mean from Task.loss, and what it is over from count."
        )
    evidence = (
        f"in {split.precision}, with dropout off, the pieces' gradient is {split.gap.error:.1%} from the whole batch's"
    )
    if split.batch_norms:
        return Cause("batch_dependent", f"{evidence}; {split.batch_norms[0]} normalises over the batch", step)
    fix = (
        "Find what ties examples together: in-batch negatives, batch statistics, unmasked padding, the root or "
        "logarithm of a mean, or means over different counts. Keep such a batch whole: gather it across ranks, and do "
        "not accumulate."
    )
    return Cause("batch_dependent", f"{evidence}: an example's loss depends on the others in its batch", step, fix=fix)
