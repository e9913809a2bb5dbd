"""From the same weights and gradient, do the weights move as in the reference? That is the clip, the optimizer, its
settings, and whatever changes the weights by hand.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from sweepgrad.diagnosis import tolerances, wording
from sweepgrad.diagnosis.answers import OWN_REFERENCE, Answer, Difference, Remark, blind_spot, unknown
from sweepgrad.diagnosis.evidence import Course, Evidence, series
from sweepgrad.diagnosis.evidence.compare import Compared
from sweepgrad.diagnosis.evidence.comparison import Comparison
from sweepgrad.diagnosis.evidence.sketches import alike, length
from sweepgrad.diagnosis.evidence.update import Update, real_clips
from sweepgrad.ledger import Gap, Row, Seen, Steps

SMALL_PART = 0.01  # of the gradient. A clip may be given only a part, whose norm is then held against this much.


class OtherNorm(Difference):
    """For the same gradient, the clip was given another. It may fire only after the updates that were replayed."""


class OtherClip(Difference):
    """From the same gradient, the optimizer got another."""


@dataclass(frozen=True, kw_only=True)
class OtherThreshold(Difference):
    """In a main run. The clip may fire only after the updates that were replayed."""

    update: Update
    twin: Update


@dataclass(frozen=True, kw_only=True)
class OtherSetting(Difference):
    name: str
    of_some: bool = False  # of the parameters


@dataclass(frozen=True, kw_only=True)
class OtherMove(Difference):
    found: Compared


def differences(evidence: Evidence) -> Iterator[Difference]:
    # A clip of a gradient that the learning rate makes up for has another threshold by right, and the move judges it.
    can_fire = evidence.main is not None and evidence.made_up_for == 1 and not never_fires(evidence.main)
    if can_fire and (norm := next(filter(None, map(_other_norm, evidence.clipped)), None)):
        yield norm
    if clipped := next((found for found in evidence.clipped if found.outcome == "differs"), None):
        text = f"the gradient is right before the clip, and after it {wording.how_far(clipped)}"
        site = next((clip.site for clip in clipped.update.rows[0].clips), clipped.update.rows[0].site)
        yield OtherClip(text, clipped.step, site, clipped.gap)
    if evidence.main and can_fire:
        yield from other_threshold(evidence.main)
    for course in evidence.courses:
        yield from _other_settings(evidence, course)
    yield from _other_settings_of_a_task(evidence)
    if moved := next((found for found in evidence.moves if found.outcome == "differs"), None):
        text = f"from the same weights and gradient, the weights' move is {wording.how_far(moved)}"
        yield OtherMove(text, moved.step, gap=moved.gap, found=moved)


def other_threshold(course: Course) -> Iterator[OtherThreshold]:
    pairs = [pair for pair in zip(course.updates, course.twin_updates, strict=False) if all(u.intact for u in pair)]
    follows_the_norm = not alike([twin.fit.threshold or 0.0 for _, twin in pairs], tolerances.LEAST_FACTOR)
    for update, twin in pairs:
        own, meant = update.fit.threshold, twin.fit.threshold
        limit = max(tolerances.LEAST_FACTOR, update.tolerance)
        if own == meant or (own and meant and (follows_the_norm or math.isclose(own, meant, rel_tol=limit))):
            continue
        words = [f"a clip at {threshold:.3g}" if threshold else "no clip" for threshold in (own, meant)]
        site = next((clip.site for run in (update, twin) for clip in run.rows[0].clips), None)
        text = f"the gradient meets {words[0]}, and the twin's {words[1]}"
        yield OtherThreshold(text, update.step, site, update=update, twin=twin)
        return


def never_fires(course: Course) -> bool:
    """To the script's own end, neither its clip nor the twin's did anything."""
    clips = [clip for update in (*course.updates, *course.twin_updates) for clip in real_clips(update.rows[0])]
    return bool(course.ledger.fact(Seen.ENDED)) and not any(clip.norm > clip.threshold for clip in clips)


def _other_norm(found: Comparison) -> Difference | None:
    own, meant = (real_clips(update.rows[0]) if update else [] for update in (found.update, found.twin))
    if len(own) != len(meant) or found.twin is None or not found.update.synced:
        return None
    for clip, other in zip(own, meant, strict=True):
        norm = clip.norm / clip.scale * found.update.fit.after_clip
        true = other.norm / other.scale * found.twin.fit.after_clip
        size = max(norm, true, SMALL_PART * length(found.expected))
        gap = Gap(abs(norm - true) / size, tolerances.LEAST_FACTOR + found.whole.tolerance)
        if clip.how == other.how == "norm" and gap.score > 1:
            text = f"the clip was given a norm of {norm:.4g}, where the same gradient has {true:.4g} in the twin"
            return OtherNorm(text, found.step, clip.site, gap)
    return None


def _other_settings(evidence: Evidence, course: Course) -> Iterator[Difference]:
    for name in settings_of_both(course):
        if apart := series.first_apart(evidence, course, partial(setting, name)):
            text = f"at update {apart.step} the optimizer's {name}{apart.of_which} is {apart}"
            site = evidence.site(Seen.OPTIMIZER) if apart.step == 1 else None
            yield OtherSetting(text, apart.step, site, name=name, of_some=bool(apart.parameters))


def settings_of_both(course: Course) -> list[str]:
    """One that the optimizer changes itself is missing from the row of that update."""
    rows = [update.rows[0] for update in (*course.updates, *course.twin_updates)]
    each = [{name for group in row.settings or () for name in group} for row in rows]
    return sorted(set.intersection(*each))


def setting(name: str, row: Row) -> list[float]:
    return [group.get(name, math.nan) for group in row.settings or ()]


def _other_settings_of_a_task(evidence: Evidence) -> Iterator[Difference]:
    own, meant = evidence.cell.first(Steps), evidence.reference.first(Steps) if evidence.reference else None
    if own is None or meant is None or evidence.other_batch:
        return
    for step, (groups, others) in enumerate(zip(own.settings, meant.settings, strict=False), 1):
        for group, other in zip(groups, others, strict=False):
            for name, value in group.items():
                if len(groups) == len(others) and not series.same(value, other.get(name, value)):
                    text = (
                        f"at update {step} the optimizer's {name} is {value:.6g}, and the reference's {other[name]:.6g}"
                    )
                    yield OtherSetting(text, step, name=name)
                    return


def otherwise(evidence: Evidence) -> Answer:
    if evidence.own_reference:
        return OWN_REFERENCE
    if unsettled := next((found for found in evidence.moves if found.outcome != "agrees"), None):
        return _not_told(evidence, unsettled)
    if not evidence.moves:
        return _not_compared(evidence)
    gap, unjudged = min((found.whole for found in evidence.moves), key=lambda gap: gap.tolerance), _coarse(evidence)
    if gap.tolerance > tolerances.BLIND:
        text = "The size of the optimizer's steps: in the compared updates, they were within the weights' rounding."
        unjudged.append(Remark("steps_too_small", text))
    if not evidence.main:
        return Answer("agrees", "every parameter, from made-up gradients", gap, unjudged=unjudged)
    if any(update.rows[0].settings is None for update in evidence.main.twin_updates):
        text = "The optimizer's settings in later updates: the twin's were not noted."
        unjudged.append(Remark("settings_unseen", text))
    detail = f"every parameter, in {wording.updates(found.step for found in evidence.moves)}"
    return Answer("agrees", detail, gap, unjudged=unjudged)


def _not_told(evidence: Evidence, found: Compared) -> Answer:
    if not evidence.main:
        return blind_spot("update_is_random", "Whether the optimizer moves shards rightly: it draws random numbers.")
    text = (
        f"In update {found.step} the weights' move is {wording.how_far(found)}, which chance could explain. Turn off "
        "what is drawn at random in or after the optimizer's step."
    )
    return unknown("update_does_not_repeat", text, gap=found.gap)


def _coarse(evidence: Evidence) -> list[Remark]:
    """Under FSDP the limit is wide."""
    gaps = [part.gap for found in evidence.moves for part in found.parts]
    beyond_rounding = [
        gap for gap in gaps if gap.error > gap.tolerance - tolerances.STEP_OF_SHARDS + tolerances.LEAST_FACTOR
    ]
    steps = evidence.cell.first(Steps)
    if not (steps and steps.sharded and beyond_rounding):
        return []
    gap = max(beyond_rounding, key=lambda gap: gap.error)
    text = (
        f"Why the optimizer moves the shards of {gap.tensor} {wording.share(gap.error)} otherwise than the whole: that "
        "is within what products in bf16 do, as Muon's are."
    )
    return [Remark("step_of_shards_is_coarse", text)]


def _not_compared(evidence: Evidence) -> Answer:
    if not evidence.comparisons:  # The gradient check says why.
        return Answer("unknown")
    if evidence.main:
        return unknown(
            "update_not_compared",
            f"How the weights move could not be compared: {evidence.twin} could not follow the script from its first "
            "update on. Let the first gradient be finite, and build the model before the first forward.",
        )
    if evidence.reference is evidence.cell:
        return Answer("does not apply", "it is the reference")
    for run in (evidence.cell, evidence.reference):
        if run and (failure := run.fact(Seen.STEPS_FAILED)):
            text = f'The optimizer could not be tried on made-up gradients: "{failure.value}" Use optimizer=adamw.'
            return unknown("update_failed", text, failure.value)
    return blind_spot("update_unseen", "How the optimizer moves the weights: the reference has no record of that.")
