"""The verdict on a task's cell: its probes against their replays, its split check, and its reference."""

import math

import numpy as np

from sweepgrad.diagnosis import flow, splitting
from sweepgrad.diagnosis.update import Update, distance, length, multiple, times
from sweepgrad.diagnosis.verdict import Cause, Verdict
from sweepgrad.diagnosis.weighting import mean_of_means, weightings
from sweepgrad.ledger import Batches, Evaluation, Gap, Ledger, Probe, Start

BLIND = 0.25  # A tolerance above this cannot vouch for anything.
METRIC_TOLERANCE = 1e-5
Trial = tuple[Probe, ...]  # one probe, on every rank


def judge(cell: Ledger, reference: Ledger | None) -> Verdict:
    verdict = Verdict()
    trials, batches = cell.across(Probe), cell.of(Batches)[0]
    trusted = reference.first(Batches) if reference else None
    _judge_batches(verdict, batches, trusted)
    if cell.facts("unrepeatable"):
        verdict.doubt(
            "unrepeatable",
            "The same weights, batch and seeds gave two different losses, so nothing can be replayed. Draw random "
            "numbers from torch, `random` or np.random, and keep counters in the model, not in a closure.",
        )
        return verdict
    _judge_trials(verdict, trials, cell)
    if trials:
        splitting.judge(verdict, cell, Update(tuple(probe.row for probe in trials[0])))
        _judge_start(verdict, cell, reference, Update(tuple(probe.row for probe in trials[0])))
    if evaluation := cell.first(Evaluation):
        verdict.add(_metric_mismatch(evaluation, cell.world_size))
    if any(probe.threshold for trial in trials for probe in trial):
        fired = f"your own threshold fired in {batches.clipped} of {batches.updates} updates"
        for cause in verdict.causes:
            if cause.id.startswith("clip_"):
                cause.evidence += f"; {fired}" + ", so this showed only at a trial's lower one" * (not batches.clipped)
            elif cause.id == "gradient_scale" and trusted and trusted.clipped != batches.clipped:
                cause.evidence += f"; {fired}, and in {trusted.clipped} of the reference's"
        verdict.note("clip_rate", fired[0].upper() + fired[1:] + ".")
    return verdict


def _worst(trial: Trial) -> Gap:
    """The gap as a whole, unless only a single tensor is out."""
    whole = max((probe.whole for probe in trial), key=lambda gap: gap.score)
    tensor = max((probe.worst_tensor for probe in trial), key=lambda gap: gap.score)
    return tensor if whole.score <= 1 < tensor.score else whole


def _judge_trials(verdict: Verdict, trials: list[Trial], cell: Ledger) -> None:
    own = [trial for trial in trials if trial[0].own_precision]
    verdict.precision_error = next((t[0].precision_error for t in own if t[0].precision_error is not None), None)
    if cell.facts("no_fp32_probe"):
        verdict.leave_unjudged(
            "no_fp32_probe", "Faults smaller than this precision's noise: the model did not run in fp32."
        )
    if bad := [trial for trial in trials if _worst(trial).score > 1]:
        verdict.gap = _worst(bad[0])
        found = [cause for trial in bad if trial[0].row.step == bad[0][0].row.step for cause in _explain(trial)]
        verdict.add(*found or [_unexplained(bad[0])])
        return
    sharp = [trial for trial in own if trial[0].whole.tolerance <= BLIND]
    if sharp:
        verdict.gap = _worst(sharp[0])  # with clipping off: a clip adds the rounding of its norm to the tolerance
    elif own:
        verdict.gap = _worst(own[0])
        verdict.doubt(
            "too_noisy",
            f"The gradient's own noise in {own[0][0].precision} would hide an error of {verdict.gap.tolerance:.0%}. "
            "Start from weights further from a minimum, and draw random numbers only from torch's default generator.",
            about=own[0][0].precision,
        )
    elif unusable := cell.facts("unusable_gradient"):
        fact = unusable[0].value
        verdict.doubt(
            "no_usable_gradient",
            f"The {fact['precision']} gradient of update {fact['step']} was {'zero' if fact['zero'] else 'not finite'} "
            "in the replay too, so there was nothing to compare. Make the first loss and gradient finite and not zero.",
            about=f"{fact['precision']} {fact['zero']}",
        )
    else:
        verdict.doubt("not_probed", "No update was probed. Run with probe=true, on data that has something to count.")


def _explain(trial: Trial) -> list[Cause]:
    update, probe = Update(tuple(probe.row for probe in trial)), trial[0]
    found = flow.causes(update, probe.threshold)
    if probe.threshold is not None or not update.finite:  # A clip changes the scale, so read it with clipping off.
        return found
    uneven = [cause for weighting in weightings(update).values() if (cause := mean_of_means(weighting, update.step))]
    factor, rest = multiple(np.mean([row.gradient for row in update.rows], axis=0), probe.expected)
    tolerance = probe.whole.tolerance
    if not uneven and factor and abs(factor - 1) > tolerance / 2 and rest <= tolerance:
        found.append(Cause("gradient_scale", f"the gradient is {times(factor, update)}", update.step))
    return found + uneven


def _unexplained(trial: Trial) -> Cause:
    probe, gap = trial[0], _worst(trial)
    tensor = max((p.worst_tensor for p in trial), key=lambda found: found.score).tensor
    if not math.isfinite(gap.error):
        return Cause("unexplained", "the step's gradient overflowed where the replay's did not", probe.row.step)
    if probe.threshold is not None and not any(p.row.clips for p in trial):
        evidence = "a gradient far above the threshold reached the optimizer unclipped"
        return Cause(
            "unexplained", evidence, probe.row.step, fix="Clip once, after the all-reduce and before the step."
        )
    evidence = (
        f"in {probe.precision}, with clipping {'on' if probe.threshold else 'off'}, the gradient is {gap.error:.2g} "
        f"from its replay, where rounding explains {gap.tolerance:.2g}; {tensor} is furthest out"
    )
    return Cause("unexplained", evidence, probe.row.step)


def _judge_start(verdict: Verdict, cell: Ledger, reference: Ledger | None, update: Update) -> None:
    """A replay shares the cell's process, and so any fault of the task that depends on the rank or world size."""
    starts = [start for rank in range(cell.world_size) for start in cell.of(Start, rank)]
    trusted = reference.first(Start) if reference else None
    if cell.facts("collectives") and cell.world_size * update.window > 1 and (not trusted or trusted.gradient is None):
        verdict.doubt(
            "collectives_need_reference",
            "The loss talks to other ranks, so only the reference's gradient can show whether it splits, and there "
            "was none to compare with. Use a batch that fits in one process.",
        )
    if len({start.data for start in starts + [trusted] * bool(trusted) if start}) > 1:
        verdict.doubt(
            "other_examples",
            "The task gave other examples in another process, so the layouts did not see the same data. Seed what "
            "makes its data, and do not let it depend on the rank.",
        )
    elif trusted is None or not starts:
        verdict.leave_unjudged("no_reference", "The comparison with the single-process run, which did not finish.")
    elif starts[0].weights.shape != trusted.weights.shape or distance(starts[0].weights, trusted.weights) > 1e-9:
        verdict.leave_unjudged(
            "other_first_weights", "Curves and final metrics: the model does not start from the reference's weights."
        )
    elif starts[0].gradient is not None and trusted.gradient is not None and not (verdict.causes or verdict.doubts):
        scale = max(length(trusted.gradient), 0.1 * starts[0].magnitude)
        gap = Gap(length(starts[0].gradient - trusted.gradient) / scale if scale else 0.0, splitting.KINKS)
        factor, rest = multiple(starts[0].gradient, trusted.gradient)
        if gap.error > 1e-4 and rest < 0.02 * gap.error:
            verdict.gap = Gap(gap.error, 1e-4)
            fix = "Take the world size out of the task's loss: return a plain mean."
            verdict.add(Cause("gradient_scale", f"the task's own gradient is {times(factor, update)}", 1, fix=fix))
        elif gap.score > 1:
            verdict.gap = gap
            evidence = (
                f"at the same weights and examples, the task's own gradient is {gap.error:.1%} from one process's"
            )
            gathers = cell.facts("collectives") and update.window > 1
            verdict.add(Cause("batch_dependent" if gathers else "unexplained", evidence, 1))


def _judge_batches(verdict: Verdict, batches: Batches, trusted: Batches | None) -> None:
    if batches.skipped:
        verdict.note(
            "skipped_steps",
            f"{batches.skipped} of {batches.updates} steps were skipped: an overflow, or nothing to count.",
        )
    if batches.diverged_at and trusted and not trusted.diverged_at:
        verdict.doubt(
            "diverged_alone",
            f"The loss has not been finite since update {batches.diverged_at}, while the reference's stayed finite. "
            "The probes came earlier. Try bf16 or fp32, or a lower learning rate.",
        )
    elif batches.diverged_at:
        verdict.note("diverged", f"The loss has not been finite since update {batches.diverged_at}.")
    if batches.examples != batches.trusted:
        evidence = f"an update holds {batches.examples} examples, and the reference's {batches.trusted}"
        if trusted:
            evidence += (
                f": {batches.seen} examples were seen in {batches.updates} updates, "
                f"against {trusted.seen} in {trusted.updates}"
            )
        fix = "Leave micro_batch unset, so that it follows from effective_batch, or lower effective_batch to match."
        verdict.add(Cause("effective_batch", evidence, 1, fix=fix if batches.examples < batches.trusted else ""))
    elif trusted:
        for step, (own, meant) in enumerate(zip(batches.lr, trusted.lr, strict=False), 1):
            if not math.isclose(own, meant, rel_tol=1e-6):
                evidence = f"at update {step} the learning rate is {own:.3g}, and the reference's {meant:.3g}"
                verdict.add(Cause("lr_schedule", evidence, step))
                break


def _metric_mismatch(evaluation: Evaluation, ranks: int) -> Cause | None:
    wrong = [
        (name, evaluation.reported.get(name, math.nan), exact)
        for name, exact in evaluation.exact.items()
        if math.isfinite(exact)
        and not math.isclose(evaluation.reported.get(name, math.nan), exact, rel_tol=METRIC_TOLERANCE, abs_tol=1e-9)
    ]
    if not wrong:
        return None
    shown = wrong[:2]
    evidence = "before the first update, the cell reports " + " and ".join(f"{n} {own:.6g}" for n, own, _ in shown)
    evidence += f"; one process gets {' and '.join(f'{exact:.6g}' for _, _, exact in shown)} from the same weights"
    if ranks > 1 and math.isclose(wrong[0][1] * ranks, wrong[0][2], rel_tol=0.15):
        evidence += f", about {ranks} times as much, which is the number of ranks"
    return Cause("metric_mismatch", evidence, 0)
