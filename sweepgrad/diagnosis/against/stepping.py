"""Do both commands clip alike, and step the same optimizer with the same settings, at the same rates, as often?"""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from sweepgrad.diagnosis import wording
from sweepgrad.diagnosis.against.aspect import OtherRates, OtherStep, apart, both, side_by_side
from sweepgrad.diagnosis.answers import Aspect, Remark, Side
from sweepgrad.diagnosis.checks import update as update_check
from sweepgrad.diagnosis.evidence import Course, Evidence, series
from sweepgrad.diagnosis.evidence.update import Update, real_clips
from sweepgrad.ledger import Epoch, Model, Seen

CLIP, OPTIMIZER, RATE, UPDATES = "clip", "optimizer", "learning rate", "updates"


def of_the_update(evidence: Evidence) -> Iterator[Aspect]:
    clip, settings = _clip(evidence), list(_settings(evidence))
    yield clip
    by_the_clip = clip.answer == "differs" and not _was_handed_over(evidence)
    yield _optimizer(evidence, explained=bool(settings) or by_the_clip)
    yield from settings


def of_the_schedule(evidence: Evidence) -> Iterator[Aspect]:
    yield _rate(evidence)
    yield _length(evidence)


def _beside(evidence: Evidence) -> tuple[Evidence, Course]:
    """With the other command's run in the twin's place."""
    assert evidence.against is not None
    return replace(evidence, courses=[evidence.against.course]), evidence.against.course


def _was_handed_over(evidence: Evidence) -> bool:
    return any(found.twin and found.twin.rows[0].given_the_gradient for found in evidence.comparisons)


def _clip(evidence: Evidence) -> Aspect:
    _, course = _beside(evidence)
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
        return Aspect(CLIP, sides[0], sides[1], "agrees")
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
    how = f"{moved.factor:.3g} times as far" if moved.factor else f"{wording.share(moved.whole.error)} otherwise"
    names = [part.name for part in moved.out]
    what = "the weights" if len(names) == len(moved.parts) else wording.listed(names)
    text = f"{own.value}; from the same weights and gradient, update {moved.step} moves {what} {how}"
    site = own.site if own.value != other.value else evidence.site(Seen.WEIGHTS_CHANGED) or own.site
    return Aspect(OPTIMIZER, Side(text, site), other, "differs", OtherStep, moved.step, moved.gap)


def _settings(evidence: Evidence) -> Iterator[Aspect]:
    """Those that differ. In two classes of optimizer, one name may mean two things."""
    (own, other), (beside, course) = _classes(evidence), _beside(evidence)
    if own.value != other.value and not _moved_otherwise(evidence):
        return
    for name in update_check.settings_of_both(course):
        read = partial(update_check.setting, name)
        if found := series.first_apart(beside, course, read):
            texts = apart(found.own, found.meant)
            where = _for_which(found, course, read) + (f" in update {found.step}" if found.step > 1 else "")
            sides = Side(texts[0] + where, own.site), Side(texts[1], other.site)
            yield Aspect(name, *sides, "differs", OtherStep, found.step)


def _for_which(found: series.Apart, course: Course, read: series.Read) -> str:
    """The parameters are named only if the number is not the same for all of them in each command."""
    rows = (run[found.step - 1].rows[0] for run in (course.updates, course.twin_updates))
    by_group = found.parameters and any(len(set(read(row))) > 1 for row in rows)
    return f" for {wording.listed(found.parameters)}" if by_group else ""


def _rate(evidence: Evidence) -> Aspect:
    (beside, course), runs = _beside(evidence), side_by_side(evidence)
    rates = [[max(update.rows[0].lr) for update in run.updates if update.rows[0].lr] for run in runs]
    if not all(rates):
        text = "The learning rate after the updates whose moves were compared: no optimizer holds it."
        return Aspect(RATE, *both("not compared"), "does not apply", doubt=Remark("no_learning_rate", text))
    by_a_metric = [bool(run.ledger.fact(Seen.SCHEDULE_FOLLOWS_A_METRIC)) for run in runs]
    judged = replace(course, updates=course.updates[:1]) if all(by_a_metric) else course
    found = series.first_apart(beside, judged, lambda row: row.lr, evidence.made_up_for)
    sites = [_site_of_the_rate(run, first=bool(found and found.step == 1)) for run in runs]
    if found:
        texts = apart(found.own, found.meant)
        which = _for_which(found, course, lambda row: row.lr)
        own = Side(f"{_curve(found.own_series)}{which}", sites[0])
        other = Side(_curve(found.meant_series), sites[1])
        sentence = f"in update {found.step} the learning rate is {texts[0]}, and the other command's {texts[1]}"
        sentence += ": it is {own}, against {other}"
        return Aspect(RATE, own, other, "differs", OtherRates, found.step, sentence=sentence)
    sides = Side(_curve(rates[0]), sites[0]), Side(_curve(rates[1]), sites[1])
    if any(by_a_metric):
        doubt = Remark("schedule_follows_a_metric", "The schedule after the first update: it follows a metric.")
        return Aspect(RATE, *sides, "agrees" if all(by_a_metric) else "unknown", doubt=doubt)
    return Aspect(RATE, *sides, "agrees")


def _site_of_the_rate(run: Course, first: bool) -> str | None:
    """Its schedule's, if it has one. A rate that is another from the start, with no warm-up, is the optimizer's."""
    rates = [max(update.rows[0].lr) for update in run.updates]
    names = [Seen.OPTIMIZER] if first and rates[0] == max(rates) else [Seen.SCHEDULER, Seen.OPTIMIZER]
    return next((fact.site for name in names for fact in run.ledger.facts(name)), None)


def _curve(every: list[float]) -> str:
    """Such as "from 0 up to 0.001 in update 10, then 0 from update 17 on"."""
    rates = [rate for rate in every if not math.isnan(rate)]
    top, last = max(rates), rates[-1]
    if all(series.same(rate, top) for rate in rates):
        return f"{top:.4g} throughout"
    peak = rates.index(top) + 1
    start = f"from {top:.4g}" if peak == 1 else f"from {rates[0]:.4g} up to {top:.4g} in update {peak}"
    if peak == len(rates):
        return start
    since = next(step for step in range(len(rates), 0, -1) if step == 1 or not series.same(rates[step - 2], last))
    when = f"from update {since} on" if since < len(rates) else f"in update {since}"
    return f"{start}{'' if peak == 1 else ', then'} to {last:.4g} {when}"


def _length(evidence: Evidence) -> Aspect:
    runs = side_by_side(evidence)
    counts, ended = [len(run.updates) for run in runs], [bool(run.ledger.fact(Seen.ENDED)) for run in runs]
    sides = [
        Side(str(count) if done else f"more than {count}", next((epoch.site for epoch in run.ledger.of(Epoch)), None))
        for run, count, done in zip(runs, counts, ended, strict=True)
    ]
    if not any(ended):
        text = "How long each command trains: both were stopped. Raise steps to see their ends."
        return Aspect(UPDATES, sides[0], sides[1], "agrees", doubt=Remark("length_unseen", text))
    if all(ended) and counts[0] == counts[1]:
        return Aspect(UPDATES, sides[0], sides[1], "agrees")
    kind = None if evidence.other_batch else OtherRates  # With another batch, it is to be expected.
    return Aspect(UPDATES, sides[0], sides[1], "differs", kind, min(counts) + 1)
