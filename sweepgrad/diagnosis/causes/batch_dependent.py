"""An example's loss depends on the others in its batch, so the parts do not add up to the whole."""

from collections.abc import Iterator

from sweepgrad.diagnosis import wording
from sweepgrad.diagnosis.evidence import Evidence, gradients
from sweepgrad.diagnosis.evidence.comparison import Comparison
from sweepgrad.diagnosis.evidence.sketches import alike
from sweepgrad.diagnosis.evidence.update import Update
from sweepgrad.diagnosis.evidence.weighting import adds_up, by_rank, equal_counts
from sweepgrad.diagnosis.verdict import ANY, Cause, Finding
from sweepgrad.ledger import Epoch, Fed, Role, Seen, Split

TIES = (
    "Find what ties examples together: in-batch negatives, batch statistics, unmasked padding, the root or logarithm "
    "of a mean, or means over different counts. Keep such a batch whole: gather it across ranks, and do not accumulate."
)


def find(evidence: Evidence) -> Iterator[Finding]:
    for course in evidence.courses[:1]:
        yield from _batch_norm(evidence, course.updates[0])
    for comparison in evidence.suspects:
        if comparison.twin:
            yield from _against_the_twin(evidence, comparison)
    fed = evidence.replays[Role.TWIN].of(Fed) if Role.TWIN in evidence.replays else []
    if any(entry and entry.collate_uses_the_batch for entry in (evidence.split, *fed)):
        text = "under one seed, the collate function gives an example other values when its companions change"
        site = next((epoch.made_at for epoch in evidence.cell.of(Epoch)), None)
        yield Finding(text, 1, site, "Normalise by statistics of the data set or of each example, not of the batch.")
    if evidence.split:
        yield from _in_the_split_check(evidence, evidence.split)
    first = evidence.first_gradient
    gathers = first and evidence.cell.facts(Seen.COLLECTIVES) and first.update.window > 1
    if first and gathers and first.factor is None and first.gap.score > 1:
        text = f"the task gathers from other ranks, and its gradient is {first.gap.error:.1%} from one process's"
        yield Finding(text, 1, gap=first.gap, unless=ANY)


def _batch_norm(evidence: Evidence, update: Update) -> Iterator[Finding]:
    for fact in () if evidence.agreeing_steps else evidence.cell.facts(Seen.BATCH_NORM):
        if update.window > 1 or (update.ranks > 1 and fact.value != "SyncBatchNorm"):
            fix = "Use GroupNorm or LayerNorm, or freeze it in eval mode. " + (
                "SyncBatchNorm cannot help: it joins ranks, not micro-batches."
                if update.window > 1
                else "Or join the ranks' statistics: nn.SyncBatchNorm.convert_sync_batchnorm(model)."
            )
            yield Finding(f"{fact.value} normalises over each micro-batch alone", 1, fact.site, fix)


def _against_the_twin(evidence: Evidence, comparison: Comparison) -> Iterator[Finding]:
    update, gap = comparison.update, comparison.gap
    if comparison.shares and comparison.factor is None and (term := equal_counts(update)) and not by_rank(term, update):
        text = "the loss is a nonlinear function of a mean over the batch, such as a root or a logarithm"
        fix = "Train on the mean itself, and take the root or logarithm only for logging."
        yield Finding(text, update.step, term.terms[0].site, fix, gap, inferred=True)
    gathers = evidence.exact and evidence.exact.facts(Seen.COLLECTIVES) and update.window > 1
    if comparison.explained or not (comparison.same_code or gathers):
        return
    text = f"each micro-batch is computed as in one process, yet together they are {wording.share(gap.error)} from "
    text += f"the whole batch's gradient{f' in {gap.tensor}' if gap.tensor else ''}"
    if gathers:
        text = f"the gradient is {wording.share(gap.error)} off, and the loss gathers over ranks but not micro-batches"
    if parting := gradients.first_parting(evidence.replays):
        text += f"; an example's values first depend on the others at {parting[0]}"
        fix = (
            "Compute this for each example alone, or keep the batch whole: gather across ranks, and do not accumulate."
        )
        yield Finding(text, update.step, parting[1], fix, gap, inferred=True)
    else:
        site = next((term.site for term in update.backwards[0][0].terms), update.backward_site)
        text += ": the loss ties the examples of a batch together"
        yield Finding(text, update.step, site, TIES, gap, inferred=True)


def _in_the_split_check(evidence: Evidence, split: Split) -> Iterator[Finding]:
    if (state := split.state) and evidence.carries_state:
        felt = state.felt if state.felt.score > 1 else None
        effect = "from one rank's examples alone"
        if felt and evidence.pieces > evidence.cell.world_size:
            effect = f"which moves the next micro-batch's gradient by {felt.error:.1%}"
        fix = "Change that state once per update and from all ranks' examples, or accept that it follows micro-batches."
        yield Finding(f"each forward changes {state.names[0]}, {effect}", split.step, fix=fix, gap=felt)
    elif evidence.split_fails and not (split.fitted and (adds_up(split) or alike([*split.fitted, 1.0], 1e-3))):
        text = f"in {split.precision}, with dropout off, the pieces' gradient is {split.gap.error:.1%} from the whole"
        if split.batch_norms:
            yield Finding(
                f"{text} batch's; {split.batch_norms[0]} normalises over the batch", split.step, gap=split.gap
            )
        else:
            text += " batch's: an example's loss depends on the others in its batch"
            text += f", in {wording.term(split.term)}" if split.term else ""
            yield Finding(text, split.step, fix=TIES, gap=split.gap)


CAUSE = Cause(
    id="batch_dependent",
    kind="recipe",
    check="splitting",
    symptom="Smaller micro-batches give another model.",
    meaning=__doc__,
    fix="Use layers that treat each example alone (LayerNorm, GroupNorm), or keep the batch together: "
    "SyncBatchNorm or gathered negatives across ranks, and no accumulation.",
    find=find,
)
