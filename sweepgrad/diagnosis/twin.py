"""Hold a script's gradient against its twin's, in the updates where both had the same weights and examples."""

from collections.abc import Sequence
from dataclasses import dataclass

from sweepgrad.diagnosis import samples, scale, windows
from sweepgrad.diagnosis.update import Update, alike, distance, length, mixture, multiple, times
from sweepgrad.diagnosis.verdict import Cause
from sweepgrad.ledger import Epoch, Gap, Ledger, Row

# Another batch shape rounds differently, which can flip a ReLU. Below these, only an exact explanation counts.
FIRST_TOLERANCE, LATER_TOLERANCE, HALF_TOLERANCE = 5e-3, 2e-2, 0.25
ROUNDING = 1e-4
SAME_WEIGHTS = 1e-5


@dataclass(frozen=True)
class Meeting:
    update: Update
    twin: Update
    gap: Gap


def updates_of(ledger: Ledger | None, twin: Sequence[Update] | None = None) -> list[Update]:
    """Without `twin`, the ledger is taken as its own."""
    updates = [Update(rows) for rows in ledger.across(Row)] if ledger else []
    return windows.without_meant_drops(updates, updates if twin is None else twin)


def obstacle(cell: Ledger, twin: Ledger, quiet: bool) -> str | None:
    """Why no two gradients of these runs can be compared, whatever their weights and examples."""
    if cell.facts("random_outside_torch") or (not quiet and (cell.facts("random") or twin.facts("random"))):
        return "its forward draws random numbers that could not be held still"
    low = any(fact.value in ("bf16", "fp16") for run in (cell, twin) for fact in run.facts("precision"))
    return "it did not run in fp32" if low and not quiet else None


def meetings(cell: Ledger, twin: Ledger) -> list[Meeting]:
    trusted = updates_of(twin)
    steady = not any(run.facts("varying_data") for run in (cell, twin))
    steady &= len({epoch.dataset_size for run in (cell, twin) for epoch in run.of(Epoch)}) == 1
    half = any(fact.value in ("bf16", "fp16") for fact in cell.facts("precision"))
    found: list[Meeting] = []
    for update, other in zip(updates_of(cell, trusted), trusted, strict=False):
        if distance(update.rows[0].weights, other.rows[0].weights) > SAME_WEIGHTS:
            break
        if (
            update.finite
            and other.finite
            and samples.same_examples(update, other, steady)
            and other.path.unclipped.any()
        ):
            meant = other.path.unclipped
            size = max(length(meant), 0.1 * update.magnitude * abs(other.path.factors[0]))
            tolerance = HALF_TOLERANCE if half else FIRST_TOLERANCE if update.step == 1 else LATER_TOLERANCE
            found.append(Meeting(update, other, Gap(length(update.path.unclipped - meant) / size, tolerance)))
    return found


def explain(meeting: Meeting, ledger: Ledger, full: int) -> Cause | None:
    """None if the two gradients agree, as far as rounding lets one tell."""
    update, twin, error = meeting.update, meeting.twin, meeting.gap.error
    if error <= (ROUNDING if meeting.gap.tolerance == FIRST_TOLERANCE else meeting.gap.tolerance):
        return None
    got, meant, site = update.path.unclipped, twin.path.unclipped, update.backwards[0][0].site
    apart = distance(got, meant)
    factor, rest = multiple(got, meant)
    if rest < 0.02 * apart:
        if update.window < full:
            return scale.short_window(update, full, factor)
        return Cause("gradient_scale", f"the gradient is {times(factor, update)}", update.step, site)
    fit = mixture(meant, [backward.own / backward.scale for rank in update.backwards for backward in rank])
    if fit and fit[1] < 0.02 * apart and min(fit[0]) > -1e-3 and not alike(fit[0], 1e-3):
        shares = [weight / sum(fit[0]) for weight in fit[0]]
        evidence = (
            f"the pieces weighed the same, where the twin's gradient gives them {min(shares):.1%} to {max(shares):.1%}"
        )
        return Cause("mean_of_means", evidence, update.step, site)
    if multiple(got - meant, update.rows[0].weights)[1] < 0.35:
        evidence = (
            "the gradient is off by a multiple of the weights: a weight penalty counts otherwise than in the twin"
        )
        fix = "Divide the penalty by the number of micro-batches along with the rest of the loss, or use weight_decay."
        return Cause("gradient_scale", evidence, update.step, site, fix=fix)
    if meeting.gap.score <= 1:
        return None
    evidence = f"at the same weights and examples, the gradient is {error:.1%} from the twin's"
    if why := batch_statistics(ledger, update) or _coupling(update, twin):
        return Cause("batch_dependent", f"{evidence}; {why}", update.step)
    return Cause("unexplained", evidence, update.step)


def batch_statistics(ledger: Ledger, update: Update) -> str | None:
    for fact in ledger.facts("batch_norm"):
        if update.window > 1 or (update.ranks > 1 and fact.value != "SyncBatchNorm"):
            return f"{fact.value} normalises over each micro-batch alone ({fact.site})"
    return None


def compares_examples(update: Update, twin: Update) -> bool:
    own, other = samples.pieces(update), samples.pieces(twin)
    return bool(own and other) and own[0].square and other[0].square and own[0].shape[0] != other[0].shape[0]


def _coupling(update: Update, twin: Update) -> str | None:
    if compares_examples(update, twin):
        return "the loss compares the examples of a batch with each other"
    outputs = [
        {
            row: value
            for piece in samples.pieces(run)
            for row, value in zip(piece.inputs, piece.outputs or (), strict=False)
        }
        for run in (update, twin)
    ]
    largest = max(map(abs, outputs[1].values()), default=0.0)
    if any(abs(value - outputs[1].get(row, value)) > 1e-3 * largest for row, value in outputs[0].items()):
        return "the model's output for an example depends on the others in its batch"
    return None
