"""The evidence on a task's cell: its trials against their replays, its split check, and its reference."""

from dataclasses import replace

from sweepgrad.diagnosis import tolerances
from sweepgrad.diagnosis.answers import Remark
from sweepgrad.diagnosis.evidence import compiled
from sweepgrad.diagnosis.evidence.bundle import Evidence, FirstGradient
from sweepgrad.diagnosis.evidence.chain import CANCELLING
from sweepgrad.diagnosis.evidence.compare import Compared, Outcome, Tensors, compare
from sweepgrad.diagnosis.evidence.comparison import Comparison
from sweepgrad.diagnosis.evidence.precision import LowPrecision, PrecisionBatch
from sweepgrad.diagnosis.evidence.sketches import distance, length, multiple
from sweepgrad.diagnosis.evidence.update import Update
from sweepgrad.diagnosis.tolerances import BLIND, EXACT, KINK_IN_A_TASK, ROUNDING
from sweepgrad.ledger import Batches, Compiled, Evaluation, Gap, Ledger, Precision, Probe, Seen, Split, Start, Steps

UNREPEATABLE = Remark(
    "unrepeatable",
    "The same weights, batch and seeds gave two different losses, so nothing can be replayed. Keep counters in the "
    "model, not in a closure, and do not make a new generator without a seed in each call.",
)


def gather(cell: Ledger, reference: Ledger | None) -> Evidence:
    batches, meant = cell.first(Batches), reference.first(Batches) if reference else None
    other_batch = (batches.examples, batches.trusted) if batches and batches.examples != batches.trusted else None
    if cell.facts(Seen.UNREPEATABLE):
        return Evidence(
            cell, reference, UNREPEATABLE, other_batch=other_batch, batches=batches, reference_batches=meant
        )
    comparisons = [_comparison(trial) for trial in cell.across(Probe)]
    first = comparisons[0].update if comparisons else None
    clip_rate = ""
    if batches:
        clip_rate = f"; at your max_norm the clip fired in {batches.clipped} of {batches.updates} updates"
        clip_rate += "" if batches.clipped else ", so this showed only in a test with a lower one"
    return Evidence(
        cell,
        reference,
        comparisons=comparisons,
        moves=_moves(cell, reference),
        not_compared=_why_not_compared(cell),
        precision=_precision(cell),
        pieces=sum(map(len, first.backwards)) if first else 1,
        other_batch=other_batch,
        clip_rate=clip_rate,
        batches=batches,
        reference_batches=meant,
        split=_worst_split(cell),
        evaluation=cell.first(Evaluation) or (_gathered(cell, reference) if reference and not other_batch else None),
        first_gradient=_first_gradient(cell, reference, first) if first and reference else None,
        compiled=compiled.by_update(cell.of(Compiled)),
    )


def _worst_split(cell: Ledger) -> Split | None:
    """Of the loss's terms. One that surely fails comes before one that cannot be told."""

    def badness(split: Split) -> tuple[object, ...]:
        fails, felt = split.gap.score > 1, bool(split.state and split.state.felt.score > 1)
        return fails and split.repeatable, fails, felt, split.gap.error if fails else split.gap.tolerance

    return max(cell.of(Split), key=badness, default=None)


def _splits(cell: Ledger) -> bool:
    """Its first gradient is that of the whole batch, as far as is known. A reference that accumulates must show it."""
    if (split := _worst_split(cell)) is None:
        return not (cell.facts(Seen.SPLIT_UNJUDGED) or cell.facts(Seen.ACCUMULATED))
    carried = cell.facts(Seen.ACCUMULATED) and split.state and split.state.felt.score > 1
    return split.repeatable and split.gap.score <= 1 and not (cell.facts(Seen.SPLIT_UNJUDGED) or carried)


def _gathered(cell: Ledger, reference: Ledger) -> Evaluation | None:
    facts, alone = cell.facts(Seen.GATHERED_METRICS), reference.first(Evaluation)
    own, meant = cell.first(Start), reference.first(Start)
    if not (facts and alone and own and meant and same_weights(own, meant)):
        return None
    return Evaluation(facts[0].value, alone.exact)


def _comparison(trial: tuple[Probe, ...]) -> Comparison:
    """One probe, on every rank."""
    probe, update = trial[0], Update(tuple(own.row for own in trial))
    whole = max((own.whole for own in trial), key=lambda gap: gap.score)
    worst = max((own.worst_tensor for own in trial), key=lambda gap: gap.score)
    outcome: Outcome = "blind" if whole.tolerance > BLIND else "agrees"
    return Comparison(
        step=update.step,
        update=update,
        got=update.gradient,
        expected=probe.expected,
        whole=whole,
        worst=worst,
        outcome="differs" if max(whole.score, worst.score) > 1 else outcome,
        precision=probe.precision,
        own_precision=probe.own_precision,
        threshold=probe.threshold,
    )


def _precision(cell: Ledger) -> LowPrecision:
    if measured := cell.of(Precision):
        return LowPrecision(measured[0].precision, [PrecisionBatch(entry) for entry in measured])
    own = next((probe for probe in cell.of(Probe) if probe.own_precision), None)
    return LowPrecision(own.precision if own else None)


def _moves(cell: Ledger, reference: Ledger | None) -> list[Compared]:
    """Of every rank's optimizer against the reference's, from the same made-up weights and gradients."""
    meant = reference.first(Steps) if reference else None
    every = [own for ranks in cell.across(Steps) for own in ranks]
    if meant is None or any((own.names, own.sizes) != (meant.names, meant.sizes) for own in every):
        return []
    tensors, found = Tensors(meant.names, meant.sizes, len(meant.weights) // len(meant.names)), []
    for own in every:
        limit = tolerances.STEP_OF_SHARDS if own.sharded else ROUNDING
        noise = tolerances.EPSILONS_OF_A_SUM * max(own.epsilon, meant.epsilon) * tensors.lengths(meant.weights)
        for step, (got, expected) in enumerate(zip(own.moves, meant.moves, strict=True), 1):
            one = compare(step, got, expected, tensors, limit, noise, tensors.lengths(got))
            by_chance = own.draws and own.sharded  # A shard gets other draws than its part of the whole.
            found.append(replace(one, outcome="blind" if by_chance else "differs") if one.out else one)
    return found


def _why_not_compared(cell: Ledger) -> Remark:
    if fact := cell.fact(Seen.NO_ROOM_TO_PROBE):
        needed, free = (f"{fact.value[name] / 2**20:,.0f} MiB" for name in ("needed", "free"))
        return Remark(
            "no_room_to_probe",
            f"No update was probed: that takes {needed} of host memory for each rank, and {free} was free. Use fewer "
            "ranks on a machine, more memory, or a model with fewer layers.",
        )
    if fact := cell.fact(Seen.UNUSABLE_GRADIENT):
        found = fact.value
        return Remark(
            "no_usable_gradient",
            f"The {found['precision']} gradient of update {found['step']} was "
            f"{'zero' if found['zero'] else 'not finite'} in the replay too, so there was nothing to compare. Make the "
            "first loss and gradient finite and not zero.",
            about=f"{found['precision']} {found['zero']}",
        )
    return Remark("not_probed", "No update was probed. Run with probe=true, on data that has something to count.")


def same_weights(start: Start, other: Start) -> bool:
    return start.weights.shape == other.weights.shape and distance(start.weights, other.weights) <= tolerances.SAME_BITS


def _first_gradient(cell: Ledger, reference: Ledger, update: Update) -> FirstGradient | None:
    own, meant = cell.first(Start), reference.first(Start)
    if own is None or meant is None or own.gradient is None or meant.gradient is None:
        return None
    same_data = all(start.data == meant.data for starts in cell.across(Start) for start in starts)
    if not (same_data and _splits(cell) and _splits(reference) and same_weights(own, meant)):
        return None
    size = max(length(meant.gradient), CANCELLING * own.magnitude)
    error = length(own.gradient - meant.gradient) / size if size else 0.0
    factor, rest = multiple(own.gradient, meant.gradient)
    if error > ROUNDING and rest < EXACT * error:
        return FirstGradient(Gap(error, ROUNDING), factor, update)
    return FirstGradient(Gap(error, KINK_IN_A_TASK), None, update)
