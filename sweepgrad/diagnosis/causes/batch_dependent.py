"""An example's loss depends on the others in its batch, so the parts do not add up to the whole."""

from collections.abc import Iterator

from sweepgrad.diagnosis import tolerances, wording
from sweepgrad.diagnosis.checks.gradient import OffTheReference, OffTheTwin
from sweepgrad.diagnosis.checks.splitting import BatchNorm, CarriedState, CollatedTogether, NotTheWhole, PartsAreRight
from sweepgrad.diagnosis.evidence import Evidence
from sweepgrad.diagnosis.evidence.sketches import alike
from sweepgrad.diagnosis.evidence.update import Update
from sweepgrad.diagnosis.evidence.weighting import adds_up, by_rank, equal_counts
from sweepgrad.diagnosis.findings import ANY, Cause, Finding, as_measured, inferred, plainly
from sweepgrad.ledger import Seen

TIES = (
    "Find what ties examples together: in-batch negatives, batch statistics, unmasked padding, the root or logarithm "
    "of a mean, or means over different counts. Keep such a batch whole: gather it across ranks, and do not accumulate."
)


COLLATE = "Normalise by statistics of the data set or of each example, not of the batch."
STATE = "Change that state once per update and from all ranks' examples, or accept that it follows micro-batches."
EACH_ALONE = "Compute this for each example alone, or keep the batch whole: gather across ranks, and do not accumulate."
OVER_ALL_RANKS = (
    "Find the statistic that each rank takes of its own examples, such as a mean or a spread, and all-reduce its sums."
)


def _batch_norm(evidence: Evidence, norm: BatchNorm) -> Iterator[Finding]:
    other_way = "Or join the ranks' statistics: nn.SyncBatchNorm.convert_sync_batchnorm(model)."
    if norm.accumulates:
        other_way = "SyncBatchNorm cannot help: it joins ranks, not micro-batches."
    yield as_measured(norm, f"Use GroupNorm or LayerNorm, or freeze it in eval mode. {other_way}")


def _parts_are_right(evidence: Evidence, parts: PartsAreRight) -> Iterator[Finding]:
    update, parting = evidence.suspects[0].update, evidence.parting
    if place := parting.mixes_at:
        text = f"{parts.text}; an example's values first depend on the others at {place.name}"
        yield inferred(parts, text, place.site, EACH_ALONE)
    else:
        text = f"{parts.text}: the loss ties the examples of a batch together"
        yield inferred(parts, text, _site_of_the_loss(update), TIES if parting.same_micro_batches else OVER_ALL_RANKS)


def _site_of_the_loss(update: Update) -> str | None:
    return next((term.site for term in update.backwards[0][0].terms), update.backward_site)


def _against_the_twin(evidence: Evidence, off: OffTheTwin) -> Iterator[Finding]:
    found, update = off.found, off.found.update
    if found.shares and found.factor is None and (term := equal_counts(update)) and not by_rank(term, update):
        text = "the loss is a nonlinear function of a mean over the batch, such as a root or a logarithm"
        fix = "Train on the mean itself, and take the root or logarithm only for logging."
        yield inferred(off, text, term.terms[0].site, fix)
    mixed = evidence.exact and evidence.exact.fact(Seen.BATCH_STATISTICS)
    if mixed and not (found.explained or evidence.parting.same_micro_batches or evidence.parting.same_share):
        off_by = wording.share(found.gap.error)
        text = f"the gradient is {off_by} off, and the loss uses a statistic of each micro-batch alone"
        yield inferred(off, text, mixed.site, OVER_ALL_RANKS if update.window == 1 else TIES)
    gathers = evidence.exact and evidence.exact.fact(Seen.COLLECTIVES)
    if gathers and update.window > 1 and not (found.explained or evidence.parting.same_micro_batches):
        text = (
            f"the gradient is {wording.share(found.gap.error)} off, and the loss gathers over ranks but not "
            "micro-batches"
        )
        yield inferred(off, text, _site_of_the_loss(update), TIES)


def _in_the_split_check(evidence: Evidence, apart: NotTheWhole) -> Iterator[Finding]:
    split = apart.split
    if split.fitted and (adds_up(split) or alike([*split.fitted, 1.0], tolerances.LEAST_FACTOR)):
        return
    if split.batch_norms:
        yield Finding(f"{apart.text}; {split.batch_norms[0]} normalises over the batch", split.step, gap=split.gap)
    else:
        text = f"{apart.text}: an example's loss depends on the others in its batch"
        text += f", in {wording.term(split.term)}" if split.term else ""
        yield Finding(text, split.step, fix=TIES, gap=split.gap)


def _gathered_in_a_task(evidence: Evidence, off: OffTheReference) -> Iterator[Finding]:
    first = off.first
    if evidence.cell.fact(Seen.COLLECTIVES) and first.update.window > 1 and first.factor is None:
        text = f"the task gathers from other ranks, and its gradient is {first.gap.error:.1%} from one process's"
        yield Finding(text, 1, gap=first.gap, unless=ANY)


CAUSE = Cause(
    id="batch_dependent",
    kind="recipe",
    check="splitting",
    symptom="Smaller micro-batches give another model.",
    meaning=__doc__,
    fix="Use layers that treat each example alone (LayerNorm, GroupNorm), or keep the batch together: "
    "SyncBatchNorm or gathered negatives across ranks, and no accumulation.",
    explains={
        BatchNorm: _batch_norm,
        PartsAreRight: _parts_are_right,
        OffTheTwin: _against_the_twin,
        CollatedTogether: plainly(COLLATE),
        CarriedState: plainly(STATE),
        NotTheWhole: _in_the_split_check,
        OffTheReference: _gathered_in_a_task,
    },
)
