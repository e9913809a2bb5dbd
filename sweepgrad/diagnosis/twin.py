"""Hold a script's gradient against its twin's, in the updates where both had the same weights and examples."""

from collections.abc import Sequence
from dataclasses import dataclass

from sweepgrad.diagnosis import samples, scale, windows
from sweepgrad.diagnosis.update import Update, alike, distance, length, mixture, multiple, times
from sweepgrad.diagnosis.verdict import Cause
from sweepgrad.diagnosis.weighting import weightings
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
    certain: bool  # no random draw can have come between the two

    @property
    def varied(self) -> bool:
        """Held still, a script that picks its examples at random picks one example over and over."""
        rows = [row for piece in samples.pieces(self.twin) for row in piece.inputs]
        return len(set(rows)) > 1 or len(rows) == 1


def updates_of(ledger: Ledger | None, twin: Sequence[Update] | None = None) -> list[Update]:
    """Without `twin`, the ledger is taken as its own."""
    updates = [Update(rows) for rows in ledger.across(Row)] if ledger else []
    return windows.without_meant_drops(updates, updates if twin is None else twin)


def in_half_precision(ledger: Ledger) -> bool:
    return any(fact.value in ("bf16", "fp16") for fact in ledger.facts("precision"))


def meet_as_they_are(cell: Ledger, twin: Ledger) -> bool:
    """Whether two main runs can be compared: in fp32, with no randomness, from the same weights and examples."""
    on_a_gpu = any(fact.value == "cuda" for run in (cell, twin) for fact in run.facts("device"))
    coarse = on_a_gpu or in_half_precision(cell) or in_half_precision(twin)  # A GPU's convolutions run in TF32.
    if coarse or any(run.facts(name) for run in (cell, twin) for name in ("random", "unjudgeable")):
        return False
    found = meetings(cell, twin)
    return bool(found) and found[0].update.step == 1 and found[0].certain


def meetings(cell: Ledger, twin: Ledger) -> list[Meeting]:
    trusted = updates_of(twin)
    steady = not any(run.facts("varying_data") for run in (cell, twin))
    steady &= len({epoch.dataset_size for run in (cell, twin) for epoch in run.of(Epoch)}) == 1
    half = in_half_precision(cell)
    escaped = any(run.facts("random_outside_torch") for run in (cell, twin))
    found: list[Meeting] = []
    for update, other in zip(updates_of(cell, trusted), trusted, strict=False):
        if distance(update.rows[0].weights, other.rows[0].weights) > SAME_WEIGHTS:
            break
        contents = [sorted(row for piece in samples.pieces(u) for row in piece.contents or ()) for u in (update, other)]
        same_inputs = samples.same_examples(update, other, steady)
        same_batches = contents[0] and contents[0] == contents[1]  # The script may yet treat them otherwise.
        if update.finite and other.finite and (same_inputs or same_batches) and other.path.unclipped.any():
            meant = other.path.unclipped
            size = max(length(meant), 0.1 * update.magnitude * abs(other.path.factors[0]))
            tolerance = HALF_TOLERANCE if half else FIRST_TOLERANCE if update.step == 1 else LATER_TOLERANCE
            certain = same_inputs and not escaped and (steady or contents[0] == contents[1])
            found.append(Meeting(update, other, Gap(length(update.path.unclipped - meant) / size, tolerance), certain))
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
        if other := _not_for_their_counts(update):
            return other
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
    fix = (
        "Look at the hand-written parts of the loss: a sum beside a mean, or a term that depends on the whole batch "
        "(top-k mining, load balancing) or on the rank."
    )
    return Cause("unexplained", evidence, update.step, fix=fix if ledger.facts("hand_written") else "")


def _not_for_their_counts(update: Update) -> Cause | None:
    """The pieces need other weights, though each counts as much as the next."""
    terms = list(weightings(update).values())
    if len(terms) != 1 or not alike([term.count for term in terms[0].terms], 1e-6) or terms[0].even:
        return None
    by_rank = {place[0]: weight for place, weight in zip(terms[0].places, terms[0].weights, strict=True)}
    if update.window > 1 and all(
        by_rank[rank] == w for (rank, _), w in zip(terms[0].places, terms[0].weights, strict=True)
    ):
        return Cause("unexplained", "ranks with equal counts give their losses different weights", update.step)
    evidence = "the loss is a nonlinear function of a mean over the batch, such as a root or a logarithm"
    fix = "Train on the mean itself, and take the root or logarithm only for logging."
    return Cause("batch_dependent", evidence, update.step, terms[0].terms[0].site, fix=fix)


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
