"""Does the optimizer get the gradient that an independent computation gives, in every parameter?"""

import math

from sweepgrad.diagnosis import tolerances, wording
from sweepgrad.diagnosis.evidence import Evidence, gradients
from sweepgrad.diagnosis.evidence.comparison import Comparison
from sweepgrad.diagnosis.evidence.compiled import gaps
from sweepgrad.diagnosis.evidence.sketches import alike
from sweepgrad.diagnosis.verdict import Answer, Remark, unknown
from sweepgrad.ledger import Gap, Seen


def check(evidence: Evidence) -> Answer:
    if evidence.own_reference:
        return Answer("does not apply", "the script is its own reference")
    if evidence.differing:
        first = evidence.differing[0]
        return Answer("differs", f"in update {first.update.step}", first.gap)
    own = [found for found in evidence.comparisons if found.own_precision]
    if not own:
        return Answer("unknown", doubts=[evidence.not_compared] if evidence.not_compared else [])
    return _of_a_script(evidence, own) if own[0].twin else _of_a_task(evidence, own)


def _of_a_task(evidence: Evidence, own: list[Comparison]) -> Answer:
    sharp = [found for found in own if found.outcome == "agrees"]
    if not sharp:
        text = (
            f"The gradient's own noise in {own[0].precision} would hide an error of {own[0].gap.tolerance:.0%}. "
            "Start from weights further from a minimum, and draw random numbers only from torch's default generator."
        )
        return unknown("too_noisy", text, own[0].precision, own[0].gap)
    unjudged = []
    if evidence.cell.facts(Seen.NO_FP32_PROBE):
        text = "Faults smaller than this precision's noise: the model did not run in fp32."
        unjudged.append(Remark("no_fp32_probe", text))
    for fact in evidence.cell.facts(Seen.NO_ROOM_TO_PROBE)[:1]:  # Uneven micro-batches may come only later.
        text = f"Update {fact.value['step']} was to be probed too, and too little memory was free. Use fewer ranks."
        return unknown("no_room_to_probe", text)
    for gap in (fact.value for fact in evidence.cell.facts(Seen.STEP_OF_SHARDS)[:1]):
        if gap is None:
            text = "Whether the optimizer moves shards as it moves whole weights: its step does not repeat."
            unjudged.append(Remark("step_of_shards_is_random", text))
        elif gap.error > tolerances.LEAST_FACTOR:
            text = (
                f"Why the optimizer moves the shards of {gap.tensor} {wording.share(gap.error)} otherwise than the "
                "whole: that is within what products in bf16 do, as Muon's are."
            )
            unjudged.append(Remark("step_of_shards_is_coarse", text))
    detail = f"every parameter, in {_updates(sharp)}, against a replay"
    if evidence.cell.facts(Seen.GRAPHS):
        if doubt := _doubt_of_the_compiled(evidence):
            return doubt
        steps = wording.listed([str(found.step) for found in evidence.compiled], 8)
        worst = max((gap for found in evidence.compiled for gap in gaps(found.batches[-1])), key=_within_its_limit)
        detail += (
            f"; compiled against uncompiled at update {steps}: off by {worst.error:.1g} in {worst.tensor}, with a "
            f"limit of {worst.tolerance:.1g}"
        )
    # The first has clipping off. A clip adds the rounding of its norm to the limit.
    return Answer("agrees", detail, sharp[0].gap, unjudged=unjudged)


def _within_its_limit(gap: Gap) -> float:
    return gap.score if gap.score <= 1 else 0.0


def _doubt_of_the_compiled(evidence: Evidence) -> Answer | None:
    if not evidence.compiled:
        text = "The compiled gradient was not held against the uncompiled one, which was zero or not finite."
        return unknown("compiled_not_compared", text)
    for found in (found for found in evidence.compiled if found.outcome != "agrees"):
        gap = found.worst
        text = f"The compiled gradient of {gap.tensor} is {wording.share(gap.error)} from the uncompiled one"
        if found.by_chance:
            text += ", but the two may draw other random numbers. Run it again with dropout and noise turned off."
            return unknown("compiled_draws_otherwise", text, gap=gap)
        return unknown("compiled_within_luck", f"{text}, but only in one batch. Run it with another seed.", gap=gap)
    return None


def _of_a_script(evidence: Evidence, every: list[Comparison]) -> Answer:
    open_ = [found for found in every if found.outcome != "agrees"]
    agreeing = [found for found in every if found.outcome == "agrees"]
    for found in open_:
        if found.outcome == "unsure" or found.update.step <= tolerances.FIRST_UPDATES or not agreeing:
            return _not_told(found)
    clipped = _clipped_by_hand(agreeing)
    if clipped and (factor := _hidden_by_a_clip(evidence, agreeing[0])):
        return unknown(
            "scale_hidden_by_a_clip",
            f"The backwards add up to {wording.times(factor, agreeing[0].update)}, and a clip written by hand then "
            "hides that in every update that was compared. Divide the loss, or clip with clip_grad_norm_.",
        )
    text = "The gradient's scale between the backwards and a clip written by hand, which fired in every update."
    unjudged = [Remark("clip_by_hand", text)] if clipped else []
    if open_:
        text = f"The gradient of {_updates(open_)}: the twin's did not repeat there, so it depends on earlier updates."
        unjudged.append(Remark("later_update_unrepeatable", text))
    clear = [found for found in agreeing if not found.out] or agreeing
    gap = max((found.whole for found in clear), key=lambda gap: gap.score)
    if not clear[0].parts:
        unjudged.append(Remark("whole_gradient_only", "Each parameter's own gradient: only the whole was recorded."))
        return Answer("agrees", f"the whole gradient, in {_updates(clear)}, against the twin", gap, unjudged=unjudged)
    whole = math.hypot(*(part.size for part in clear[0].parts))
    telling = [part for part in clear[0].parts if part.size > gradients.NEGLIGIBLE * whole]
    loosest = max(telling, key=lambda part: part.gap.tolerance).gap
    detail = (
        f"every parameter, in {_updates(clear)}, against the fed twin; the loosest limit is {loosest.tolerance:.1g}, "
        f"for {loosest.tensor}"
    )
    return Answer("agrees", detail, gap, unjudged=unjudged)


def _clipped_by_hand(agreeing: list[Comparison]) -> bool:
    """No clip was called, and yet every gradient was brought to one norm."""
    rows = [found.update.rows[0] for found in agreeing]
    kept = [found.twin.fit.factors[0] for found in agreeing if found.twin and found.twin.intact]
    one_norm = alike([row.norm or 0.0 for row in rows], tolerances.LEAST_FACTOR)
    varies = len(kept) == len(rows) and not alike(kept, tolerances.LEAST_FACTOR)
    return one_norm and varies and not any(row.clips for row in rows)


def _hidden_by_a_clip(evidence: Evidence, first: Comparison) -> float | None:
    """The factor between the two sums of backwards, unless some line applies it to the gradient."""
    own, meant = (update.fit.factors[0] if update else 1.0 for update in (first.update, first.twin))
    seen = evidence.exact.facts(Seen.RESCALED) if evidence.exact else []
    constants = [1.0, *(fact.value[1] for fact in seen if fact.value[0] == "gradient")]
    products = [a * b for a in constants for b in constants]
    return None if any(math.isclose(own / meant, c, rel_tol=0.01) for c in products) else meant / own


def _not_told(found: Comparison) -> Answer:
    gap = max(found.whole, found.worst, key=lambda gap: gap.error) if found.outcome == "unsure" else found.whole
    where = f"In update {found.update.step} the gradient{f' of {gap.tensor}' if gap.tensor else ''}"
    if found.outcome == "blind":
        text = (
            f"{where} is {wording.share(gap.error)} from the twin's, but the twin's own changes as much on the "
            "same weights and examples. If a weight in the loss changes with time, let it count updates, not "
            "micro-batches. Otherwise turn off what is drawn at random after the loader, and use one DataLoader."
        )
        return unknown("gradient_does_not_repeat", text, gap=gap)
    text = (
        f"{where} is {wording.share(gap.error)} from the twin's, which one flipped ReLU or maximum could explain. Run "
        "it again with another seed or effective_batch, and enough steps for four updates: luck does not repeat."
    )
    return unknown("gradient_within_luck", text, gap=gap)


def _updates(comparisons: list[Comparison]) -> str:
    steps = list(dict.fromkeys(str(found.update.step) for found in comparisons))
    return f"update{'s' if len(steps) > 1 else ''} {wording.listed(steps, 8)}"
