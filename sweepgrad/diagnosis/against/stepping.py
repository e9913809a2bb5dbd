"""Do both commands clip alike, and step the same optimizer with the same settings?"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from sweepgrad.diagnosis import wording
from sweepgrad.diagnosis.against.aspect import OtherStep, apart, side_by_side
from sweepgrad.diagnosis.answers import Aspect, Side
from sweepgrad.diagnosis.checks import update as update_check
from sweepgrad.diagnosis.evidence import Course, Evidence, series
from sweepgrad.diagnosis.evidence.update import Update, real_clips
from sweepgrad.ledger import Model, Seen

CLIP, OPTIMIZER = "clip", "optimizer"


def of_the_update(evidence: Evidence) -> Iterator[Aspect]:
    clip, settings = _clip(evidence), list(_settings(evidence))
    yield clip
    by_the_clip = clip.answer == "differs" and not _was_handed_over(evidence)
    yield _optimizer(evidence, explained=bool(settings) or by_the_clip)
    yield from settings


def as_the_twin(evidence: Evidence) -> tuple[Evidence, Course]:
    """With the other command's run in the twin's place."""
    assert evidence.against is not None
    return replace(evidence, courses=[evidence.against.course]), evidence.against.course


def _was_handed_over(evidence: Evidence) -> bool:
    return any(found.twin and found.twin.rows[0].given_the_gradient for found in evidence.comparisons)


def _clip(evidence: Evidence) -> Aspect:
    _, course = as_the_twin(evidence)
    matters = evidence.made_up_for == 1 and not update_check.never_fires(course)
    other = next(update_check.other_threshold(course), None) if matters else None
    step = other.step if other else 1
    runs = side_by_side(evidence)
    sides = [_clip_of(run, run.updates[step - 1]) for run in runs]
    if other:
        sentence = "this command clips {own}, and the other {other}"
        return Aspect(CLIP, sides[0], sides[1], "differs", OtherStep, step, sentence=sentence)
    found = next((found for found in evidence.clipped if found.outcome == "differs"), None)
    if found is None or not _trains_the_same(evidence):
        only_one = len({bool(real_clips(run.updates[0].rows[0])) for run in runs}) > 1
        return Aspect(CLIP, sides[0], sides[1], "does not apply" if only_one else "agrees")
    text = f"{sides[0].value}, after which the same gradient is {wording.share(found.gap.error)} off"
    return Aspect(CLIP, replace(sides[0], value=text), sides[1], "differs", OtherStep, found.step, found.gap)


def _trains_the_same(evidence: Evidence) -> bool:
    """Or else the clip meets another norm, through no fault of its own."""
    assert evidence.against is not None
    own, other = (run.first(Model) for run in (evidence.cell, evidence.against.other.cell))
    return bool(own and other and sum(own.reached) == sum(other.reached))


def _clip_of(course: Course, update: Update) -> Side:
    clips = real_clips(update.rows[0])
    if not clips:
        return Side("nothing", update.rows[0].site)
    fired = sum(any(clip.norm > clip.threshold for clip in real_clips(one.rows[0])) for one in course.updates)
    threshold = update.fit.threshold or clips[0].threshold
    what = "each value" if clips[0].how == "value" else "the norm"
    return Side(f"{what} at {threshold:.4g}, which fired in {fired} of {len(course.updates)} updates", clips[0].site)


def _classes(evidence: Evidence) -> tuple[Side, Side]:
    facts = [run.ledger.facts(Seen.OPTIMIZER)[0] for run in side_by_side(evidence)]
    return Side(facts[0].value, facts[0].site), Side(facts[1].value, facts[1].site)


def _moved_otherwise(evidence: Evidence) -> bool:
    return any(found.outcome == "differs" for found in evidence.moves)


def _optimizer(evidence: Evidence, explained: bool) -> Aspect:
    """`explained`: something else accounts for another move."""
    own, other = _classes(evidence)
    moved = next((found for found in evidence.moves if found.outcome == "differs"), None)
    if moved is None or (explained and own.value == other.value):
        return Aspect(OPTIMIZER, own, other, "agrees" if moved or evidence.moves else "unknown")
    how = (
        f"{moved.factor:.3g} times as far"
        if moved.factor
        else f"to a place {wording.share(moved.whole.error)} of that move away"
    )
    names = [part.name for part in moved.out]
    what = "the weights" if len(names) == len(moved.parts) else wording.listed(names)
    text = f"{own.value}; from the same weights and gradient, update {moved.step} moves {what} {how}"
    site = own.site if own.value != other.value else evidence.site(Seen.WEIGHTS_CHANGED) or own.site
    return Aspect(OPTIMIZER, Side(text, site), other, "differs", OtherStep, moved.step, moved.gap)


def _settings(evidence: Evidence) -> Iterator[Aspect]:
    """Those that differ. In two classes of optimizer, one name may mean two things."""
    (own, other), (beside, course) = _classes(evidence), as_the_twin(evidence)
    if own.value != other.value and not _moved_otherwise(evidence):
        return
    for name in update_check.settings_of_both(course):
        read = partial(update_check.setting, name)
        if found := series.first_apart(beside, course, read):
            texts = apart(found.own, found.meant)
            where = for_which(found, course, read) + (f" in update {found.step}" if found.step > 1 else "")
            sides = Side(texts[0] + where, own.site), Side(texts[1], other.site)
            yield Aspect(name, *sides, "differs", OtherStep, found.step)


def for_which(found: series.Apart, course: Course, read: series.Read) -> str:
    """The parameters are named only if the number is not the same for all of them in each command."""
    rows = (run[found.step - 1].rows[0] for run in (course.updates, course.twin_updates))
    by_group = found.parameters and any(len(set(read(row))) > 1 for row in rows)
    return f" for {wording.listed(found.parameters)}" if by_group else ""
