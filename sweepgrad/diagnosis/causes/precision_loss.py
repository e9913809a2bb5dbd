"""Low precision moves the gradient far more than its rounding explains: underflow, a sensitive operation or a
stale cast.
"""

import math
from collections.abc import Iterator

from sweepgrad.diagnosis.checks.precision import PrecisionLost, StaleCasts
from sweepgrad.diagnosis.evidence import Evidence
from sweepgrad.diagnosis.evidence.update import Update
from sweepgrad.diagnosis.findings import Cause, Finding, plainly
from sweepgrad.ledger import Mark

LEAVE_AUTOCAST = (
    "Leave the autocast block before each optimizer step: it keeps its casts of the weights until the outermost block "
    "ends. Put only the forward and the loss inside it."
)
SCALE_THE_LOSS = (
    "Run the backward on the scaled loss. If a library should do that, as DeepSpeed should, use another "
    "release, a ZeRO stage above 0, or bf16."
)


def _where(evidence: Evidence, lost: PrecisionLost) -> Iterator[Finding]:
    low, text = evidence.precision, lost.text
    if low.place:
        yield Finding(f"{text}; precision is first lost at {low.place[0]}", 1, low.place[1], gap=lost.gap)
        return
    measured = low.batches[0].measured
    if measured.traces:
        names = sorted(low.batches[0].lost_parameters, key=measured.names.index)
        text += "; every module's output is close to fp32's"
        text += f", and the backward first loses it at {names[-1]}" if names else ""
    site = evidence.main.updates[0].backward_site if evidence.main else None
    finite = bool(lost.gap and math.isfinite(lost.gap.error))
    if evidence.main and _unscaled_in_vain(evidence.main.updates[0]):
        scale = 1 / evidence.main.updates[0].fit.factors[0]
        text = f"{lost.text}; it was divided by a loss scale of {scale:.0f}, by which the loss was never multiplied"
        yield Finding(text, 1, site, SCALE_THE_LOSS, lost.gap)
        return
    yield Finding(text, 1, site, _in_the_backward(low.used, measured.loss_scale, finite, bool(low.vanished)), lost.gap)


def _unscaled_in_vain(update: Update) -> bool:
    unscaled = any(isinstance(event, Mark) and event.what == "unscale" for event in update.rows[0].events)
    return unscaled and update.loss_scale == 1 and 0 < update.fit.factors[0] < 1


def _in_the_backward(used: str | None, loss_scale: float, finite: bool, vanished: bool) -> str:
    if used == "fp16" and finite and loss_scale == 1:
        return "Small gradients underflow in fp16. Scale the loss with an enabled torch.amp.GradScaler, or use bf16."
    if used == "fp16" and finite:
        return (
            f"Gradients underflow even at a loss scale of {loss_scale:.0f}. Start the scaler higher, take a very small "
            "factor out of the loss, or use bf16."
        )
    if vanished:
        return (
            "A forward under no_grad leaves casts without a gradient in autocast's cache. Give it an autocast block of "
            "its own, or pass cache_enabled=False."
        )
    return "Compute the loss in fp32: call .float() on the model's output, outside autocast."


CAUSE = Cause(
    id="precision_loss",
    kind="bug",
    check="precision",
    symptom="bf16 or fp16 learns worse than fp32, or not at all.",
    meaning=__doc__,
    fix="Keep the sensitive part in fp32: put it inside torch.autocast(device, enabled=False), and give it fp32 "
    "inputs.",
    explains={StaleCasts: plainly(LEAVE_AUTOCAST), PrecisionLost: _where},
    changes_the_gradient=False,
)
