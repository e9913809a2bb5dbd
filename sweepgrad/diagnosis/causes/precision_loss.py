"""Low precision moves the gradient far more than its rounding explains: underflow, a sensitive operation or a
stale cast.
"""

import math
from collections.abc import Iterator

from sweepgrad.diagnosis import wording
from sweepgrad.diagnosis.evidence import Evidence
from sweepgrad.diagnosis.verdict import Cause, Finding
from sweepgrad.ledger import Gap, Seen


def find(evidence: Evidence) -> Iterator[Finding]:
    low = evidence.precision
    for fact in (fact for fact in evidence.cell.facts(Seen.STALE_CASTS) if fact.value):
        text = (
            f"update 2 ran on copies of {wording.listed(fact.value)} that were cast to {low.used} "
            "before the optimizer changed them, so the model never sees its updates"
        )
        fix = (
            "Leave the autocast block before each optimizer step: it keeps its casts of the weights until the "
            "outermost block ends. Put only the forward and the loss inside it."
        )
        yield Finding(text, 2, evidence.site(Seen.AUTOCAST) or fact.site, fix, low.gap if low.lost else None)
    if not low.lost or low.gap is None:
        return
    measured, gap = low.batches[0].measured, low.gap
    subject = f"the gradient of {wording.listed(low.lost_parameters)}" if gap.tensor else "the gradient"
    vanished = [
        name for name, kept, norm in zip(measured.names, measured.kept, measured.norms, strict=True) if kept == 0 < norm
    ]
    if not math.isfinite(gap.error):
        text = f"in {low.used} {subject} is not finite, and in fp32 it is"
    elif not any(measured.kept):
        text = f"in {low.used} the gradient is zero, and in fp32 it is not"
    else:
        text = (
            f"in {low.used} {subject} is at least {wording.share(gap.error)} from fp32's at the same weights, in "
            f"each of {len(low.batches)} batches, where rounding explains {wording.share(gap.tolerance)}"
        )
        text += f"; that of {wording.listed(vanished)} is zero" if vanished else ""
    site = evidence.courses[0].updates[0].backward_site if evidence.courses else None
    if low.place:
        yield Finding(f"{text}; precision is first lost at {low.place[0]}", 1, low.place[1], gap=gap)
    else:
        names = sorted(low.batches[0].lost_parameters, key=measured.names.index)
        text += "; every module's output is close to fp32's" if measured.traces else ""
        text += f", and the backward first loses it at {names[-1]}" if names and measured.traces else ""
        yield Finding(text, 1, site, _in_the_backward(low.used, measured.loss_scale, gap, bool(vanished)), gap)


def _in_the_backward(used: str | None, loss_scale: float, gap: Gap, vanished: bool) -> str:
    if used == "fp16" and math.isfinite(gap.error) and loss_scale == 1:
        return "Small gradients underflow in fp16. Scale the loss with an enabled torch.amp.GradScaler, or use bf16."
    if used == "fp16" and math.isfinite(gap.error):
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
    find=find,
    changes_the_gradient=False,
)
