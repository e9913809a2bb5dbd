"""Is low precision's gradient as close to fp32's as rounding allows, and do the weights move?"""

import math
from collections.abc import Iterator
from dataclasses import replace

from sweepgrad.diagnosis import tolerances, wording
from sweepgrad.diagnosis.answers import Answer, Difference, Remark, unknown
from sweepgrad.diagnosis.evidence import Evidence
from sweepgrad.diagnosis.evidence.precision import EPSILONS, LowPrecision
from sweepgrad.ledger import Gap, Movement, Seen


class StaleCasts(Difference):
    pass


class PrecisionLost(Difference):
    pass


class RoundedAway(Difference):
    pass


def differences(evidence: Evidence) -> Iterator[Difference]:
    low = evidence.precision
    if stale := next((fact for fact in evidence.cell.facts(Seen.STALE_CASTS) if fact.value), None):
        text = (
            f"update 2 ran on copies of {wording.listed(stale.value)} that were cast to {low.used} "
            "before the optimizer changed them, so the model never sees its updates"
        )
        yield StaleCasts(text, 2, evidence.site(Seen.AUTOCAST) or stale.site, low.gap if low.lost else None)
    if low.lost and low.gap and not _uses_float8(evidence):
        yield PrecisionLost(_how_it_is_lost(low, low.gap), 1, gap=low.gap)
    for movement in evidence.cell.of(Movement):
        if movement.plain and movement.stuck > tolerances.STUCK:
            text = (
                f"{movement.stuck:.0%} of the {movement.precision} weights that had a gradient never changed in "
                f"{movement.updates} updates, above all in {wording.listed(movement.names)}: a step below half the "
                "spacing of that type is rounded away"
            )
            site = evidence.site(Seen.HALVED) or evidence.site(Seen.OPTIMIZER)
            yield RoundedAway(text, 1, site, Gap(movement.stuck, tolerances.STUCK))


def _uses_float8(evidence: Evidence) -> bool:
    return bool(evidence.exact and evidence.exact.fact(Seen.FLOAT8))


def _how_it_is_lost(low: LowPrecision, gap: Gap) -> str:
    subject = f"the gradient of {wording.listed(low.lost_parameters)}" if gap.tensor else "the gradient"
    if not math.isfinite(gap.error):
        return f"in {low.used} {subject} is not finite, and in fp32 it is"
    if not any(low.batches[0].measured.kept):
        return f"in {low.used} the gradient is zero, and in fp32 it is not"
    text = (
        f"in {low.used} {subject} is at least {wording.share(gap.error)} from fp32's at the same weights, in "
        f"each of {len(low.batches)} batches, where rounding explains {wording.share(gap.tolerance)}"
    )
    return text + (f"; that of {wording.listed(low.vanished)} is zero" if low.vanished else "")


def otherwise(evidence: Evidence) -> Answer:
    answer, cell = _compared(evidence), evidence.cell
    unjudged = []
    if evidence.comparisons and not cell.of(Movement):
        text = "Whether weights that are stored in half precision move: that was not recorded."
        unjudged.append(Remark("movement_unseen", text))
    if evidence.courses and answer.status == "agrees" and not cell.facts(Seen.STALE_CASTS):
        text = "Whether a later update still uses autocast's copies of the first weights: none was seen."
        unjudged.append(Remark("casts_unseen", text))
    if answer.status == "agrees" and answer.gap and answer.gap.tolerance > 1:
        text = "A loss of precision short of a vanished gradient: rounding alone moves this model's gradient too far."
        unjudged.append(Remark("precision_coarse", text))
    return replace(answer, unjudged=unjudged)


def _compared(evidence: Evidence) -> Answer:
    low = evidence.precision
    if (step := evidence.diverged_alone) is not None:
        return unknown(
            "diverged_alone",
            f"The run has not been finite since update {step}, while the reference's stayed finite. The updates that "
            "were compared do not show why. Try bf16 or fp32, or a lower learning rate.",
        )
    for movement in evidence.cell.of(Movement):
        if not movement.plain and movement.stuck > tolerances.STUCK:
            return unknown(
                "weights_at_rest",
                f"{movement.stuck:.0%} of the {movement.precision} weights did not move, but this optimizer may keep "
                "small steps for later. Raise steps, or hold the weights in fp32.",
            )
    if _uses_float8(evidence):
        text = "Whether fp8 is precise enough cannot be judged. The rest was compared with its tensors kept in fp32."
        return unknown("float8", text)
    if low.used is None:
        text = "The precision that the script computes in was not seen. Let its loss come from torch's operations."
        return unknown("precision_unseen", text) if evidence.courses else Answer("unknown")
    if low.used not in EPSILONS:
        return Answer("does not apply", f"it ran in {low.used}")
    if low.gap and not low.suspect:
        return Answer("agrees", f"{low.used} against fp32, at the same weights and examples", low.gap)
    if evidence.cell.facts(Seen.NO_FP32_PROBE):
        text = f"Whether {low.used} is precise enough could not be judged: the model does not run without autocast."
        return unknown("no_fp32_gradient", text + " Let it run in fp32 too.")
    if evidence.courses and not any(update.finite for update in evidence.courses[0].updates):
        text = f"None of the {len(evidence.courses[0].updates)} updates had a finite gradient."
        return unknown("no_usable_gradient", text + " Raise steps, so that the loss scale can settle.")
    why = "too few batches gave a usable gradient in both" if low.batches else "it could not be run in both"
    return unknown(
        "precision_not_compared",
        f"The {low.used} gradient could not be held against fp32's: {why}. The cell's logs may say why.",
        why,
    )
