"""From the same weights and examples, is the gradient what an independent computation gives, in every parameter?"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from sweepgrad.diagnosis import tolerances, wording
from sweepgrad.diagnosis.answers import OWN_REFERENCE, Answer, Difference, Remark, unknown
from sweepgrad.diagnosis.checks import loss_terms
from sweepgrad.diagnosis.evidence import Evidence
from sweepgrad.diagnosis.evidence.bundle import FirstGradient
from sweepgrad.diagnosis.evidence.comparison import Comparison
from sweepgrad.diagnosis.evidence.compiled import CompiledStep, gaps
from sweepgrad.diagnosis.evidence.sketches import alike
from sweepgrad.ledger import Replay, Row, Seen


@dataclass(frozen=True, kw_only=True)
class OffTheTwin(Difference):
    """A script's gradient, in the first update in which it differs."""

    found: Comparison


@dataclass(frozen=True, kw_only=True)
class OffTheReplay(Difference):
    """A task's, in one trial of that update."""

    found: Comparison


@dataclass(frozen=True, kw_only=True)
class OffTheReference(Difference):
    """A task's first, which agreed with the replay in its own process."""

    first: FirstGradient


class NotFinite(Difference):
    pass


class OffWhenCompiled(Difference):
    pass


def differences(evidence: Evidence) -> Iterator[Difference]:
    for found in evidence.suspects:
        if found.twin:
            text = f"at the same weights and examples, the gradient is {wording.how_far(found)}"
            yield OffTheTwin(text, found.step, found.update.backward_site, found.gap, found=found)
        else:
            yield OffTheReplay(_off_the_replay(found), found.step, gap=found.gap, found=found)
    if update := evidence.not_finite:
        places = [f"rank {rank}" for rank, own in enumerate(update.own_sums) if not np.isfinite(own).all()]
        text = f"at the same weights and examples, the gradient is not finite, and {evidence.twin}'s is"
        text += (
            f"; it begins in a backward of {wording.listed(places)}" if places else "; the backwards gave finite ones"
        )
        yield NotFinite(text, update.step, update.backward_site if places else update.rows[0].site)
    yield from loss_terms.differences(evidence)
    if (first := evidence.first_gradient) and first.gap.score > 1:
        text = f"at the same weights and examples, the task's own gradient is {first.gap.error:.1%} from one process's"
        yield OffTheReference(text, 1, gap=first.gap, first=first)
    for compiled in evidence.compiled:
        if compiled.outcome == "differs":
            yield OffWhenCompiled(_off_when_compiled(compiled), compiled.step, gap=compiled.out[0])


def _off_the_replay(found: Comparison) -> str:
    if not math.isfinite(found.gap.error):
        return "the step's gradient overflowed where the replay's did not"
    if not found.got.any():
        return "the step's gradient is zero, and the replay's is not"
    return (
        f"in {found.precision}, with clipping {'on' if found.threshold else 'off'}, the gradient is "
        f"{found.gap.error:.2g} from its replay, where rounding explains {found.gap.tolerance:.2g}; "
        f"{found.worst.tensor} is furthest out"
    )


def _off_when_compiled(found: CompiledStep) -> str:
    gap, others = found.out[0], [str(gap.tensor) for gap in found.out[1:]]
    how = f"at least {wording.share(gap.error)} from the uncompiled one" if math.isfinite(gap.error) else "not finite"
    text = (
        f"at the weights of update {found.step}, the compiled gradient of {gap.tensor} is {how}, in each of "
        f"{len(found.batches)} batches, where rounding explains {wording.share(gap.tolerance)}"
    )
    return text + (f"; {wording.listed(others)} {wording.is_or_are(others)} out too" if others else "")


def otherwise(evidence: Evidence) -> Answer:
    if evidence.own_reference:
        return OWN_REFERENCE
    own = [found for found in evidence.comparisons if found.own_precision]
    if not own:
        return Answer("unknown", doubts=[evidence.not_compared] if evidence.not_compared else [])
    return _of_a_script(evidence, own) if evidence.main else _of_a_task(evidence, own)


def _of_a_task(evidence: Evidence, own: list[Comparison]) -> Answer:
    sharp = [found for found in own if found.outcome == "agrees"]
    if not sharp:
        text = (
            f"The gradient's own noise in {own[0].precision} would hide an error of {own[0].gap.tolerance:.0%}. "
            "Start from weights further from a minimum, and draw random numbers only from torch's default generator."
        )
        return unknown("too_noisy", text, own[0].precision, own[0].gap)
    if fact := evidence.cell.fact(Seen.NO_ROOM_TO_PROBE):  # Uneven micro-batches may come only later.
        text = f"Update {fact.value['step']} was to be probed too, and too little memory was free. Use fewer ranks."
        return unknown("no_room_to_probe", text)
    unjudged = []
    if evidence.cell.fact(Seen.NO_FP32_PROBE):
        text = "Faults smaller than this precision's noise: the model did not run in fp32."
        unjudged.append(Remark("no_fp32_probe", text))
    detail = f"every parameter, in {wording.updates(found.step for found in sharp)}, against a replay"
    if evidence.cell.fact(Seen.GRAPHS):
        if doubt := _doubt_of_the_compiled(evidence.compiled):
            return doubt
        every = [gap for found in evidence.compiled for gap in gaps(found.batches[-1])]
        worst = max(every, key=lambda gap: gap.score if gap.score <= 1 else 0.0)
        detail += (
            f"; compiled against uncompiled at {wording.updates(found.step for found in evidence.compiled)}: off by "
            f"{worst.error:.1g} in {worst.tensor}, with a limit of {worst.tolerance:.1g}"
        )
    # The first has clipping off. A clip adds the rounding of its norm to the limit.
    return Answer("agrees", detail, sharp[0].gap, unjudged=unjudged)


def _doubt_of_the_compiled(compiled: Sequence[CompiledStep]) -> Answer | None:
    if not compiled:
        text = "The compiled gradient was not held against the uncompiled one, which was zero or not finite."
        return unknown("compiled_not_compared", text)
    found = next((found for found in compiled if found.outcome != "agrees"), None)
    if found is None:
        return None
    gap = found.worst
    text = f"The compiled gradient of {gap.tensor} is {wording.share(gap.error)} from the uncompiled one"
    if found.by_chance:
        text += ", but the two may draw other random numbers. Run it again with dropout and noise turned off."
        return unknown("compiled_draws_otherwise", text, gap=gap)
    return unknown("compiled_within_luck", f"{text}, but only in one batch. Run it with another seed.", gap=gap)


def _of_a_script(evidence: Evidence, every: list[Comparison]) -> Answer:
    if unsettled := next((found for found in every if found.outcome != "agrees"), None):
        return _not_told(unsettled)
    unjudged = _left_out(evidence)
    if unjudged and evidence.not_compared and evidence.exact and evidence.exact.fact(Seen.BATCH_STATISTICS):
        return Answer("unknown", doubts=[evidence.not_compared])  # The first batch was made before anything watched.
    if _clipped_by_hand(every):
        if factor := _hidden_by_a_clip(evidence, every[0]):
            return unknown(
                "scale_hidden_by_a_clip",
                f"The backwards add up to {wording.times(factor, every[0].update)}, and a clip written by hand then "
                "hides that in every update that was compared. Divide the loss, or clip with clip_grad_norm_.",
            )
        text = "The gradient's scale between the backwards and a clip written by hand, which fired in every update."
        unjudged.append(Remark("clip_by_hand", text))
    loosest = max((part.gap for found in every for part in found.telling), key=lambda gap: gap.tolerance)
    detail = (
        f"every parameter, in {wording.updates(found.step for found in every)}, against {evidence.twin}; the loosest "
        f"limit is {loosest.tolerance:.1g}, for {loosest.tensor}"
    )
    return Answer("agrees", detail, max((found.whole for found in every), key=lambda gap: gap.score), unjudged=unjudged)


def _left_out(evidence: Evidence) -> list[Remark]:
    """Updates that the replays were to compare. One that the loss scale skipped is no update."""
    order = evidence.exact.first(Replay) if evidence.exact else None
    made = {row.step for row in evidence.exact.of(Row) if not row.skipped} if evidence.exact else set()
    missing = made.intersection(order.compared if order else ()) - {found.step for found in evidence.comparisons}
    text = f"The gradient of {wording.updates(missing)}: {evidence.twin} was not given the same, or had no usable one."
    return [Remark("updates_left_out", text)] if missing else []


def _clipped_by_hand(every: list[Comparison]) -> bool:
    """No clip was called, and yet every gradient was brought to one norm."""
    rows = [found.update.rows[0] for found in every]
    kept = [found.twin.fit.factors[0] for found in every if found.twin and found.twin.intact]
    one_norm = alike([row.norm or 0.0 for row in rows], tolerances.LEAST_FACTOR)
    varies = len(kept) == len(rows) and not alike(kept, tolerances.LEAST_FACTOR)
    return one_norm and varies and not any(row.clips for row in rows)


def _hidden_by_a_clip(evidence: Evidence, first: Comparison) -> float | None:
    """The factor between the two sums of backwards, unless some line applies it to the gradient."""
    own, meant = (update.fit.factors[0] if update else 1.0 for update in (first.update, first.twin))
    seen = evidence.exact.facts(Seen.RESCALED) if evidence.exact else []
    constants = [1.0, *(fact.value[1] for fact in seen if fact.value[0] == "gradient")]
    products = [a * b for a in constants for b in constants]
    return None if any(math.isclose(own / meant, c, rel_tol=tolerances.SAME_FACTOR) for c in products) else meant / own


def _not_told(found: Comparison) -> Answer:
    text = (
        f"In update {found.step} the gradient is {wording.how_far(found)}, but that could not be told from chance. "
        "Turn off what is drawn at random after the loader, and use one DataLoader. If the loss keeps state from one "
        "update to the next, audit a smaller model, for which no update is left out."
    )
    return unknown("gradient_does_not_repeat", text, gap=found.gap)
