"""Do both commands train at the same learning rates, for as many updates?"""

import math
from collections.abc import Iterator
from dataclasses import replace

from sweepgrad.diagnosis.against import forecasts
from sweepgrad.diagnosis.against.aspect import OtherRates, apart, both, side_by_side
from sweepgrad.diagnosis.against.stepping import as_the_twin, for_which
from sweepgrad.diagnosis.answers import Aspect, Remark, Side
from sweepgrad.diagnosis.evidence import Course, Evidence, series
from sweepgrad.ledger import Epoch, Seen

RATE, UPDATES = "learning rate", "updates"


def aspects(evidence: Evidence) -> Iterator[Aspect]:
    yield (rate := _rate(evidence))
    if rate.answer == "agrees":
        yield from forecasts.aspects(evidence)
    yield _length(evidence)


def _rate(evidence: Evidence) -> Aspect:
    (beside, course), runs = as_the_twin(evidence), side_by_side(evidence)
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
        which = for_which(found, course, lambda row: row.lr)
        own = Side(f"{_curve(found.own_series)}{which}", sites[0])
        other = Side(_curve(found.meant_series), sites[1])
        sentence = f"in update {found.step} the learning rate is {texts[0]}, and the other command's {texts[1]}"
        sentence += ": it is {own}, against {other}"
        return Aspect(RATE, own, other, "differs", OtherRates, found.step, sentence=sentence)
    sides = Side(_curve(rates[0]), sites[0]), Side(_curve(rates[1]), sites[1])
    if any(by_a_metric):
        doubt = Remark("schedule_follows_a_metric", "The schedule after the first update: it follows a metric.")
        return Aspect(RATE, *sides, "agrees" if all(by_a_metric) else "unknown", doubt=doubt)
    if evidence.other_batch and sides[0].value != sides[1].value:  # They agree if counted in examples.
        return Aspect(RATE, *sides, "does not apply")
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
        return Aspect(UPDATES, sides[0], sides[1], "does not apply", doubt=Remark("length_unseen", text))
    if all(ended) and counts[0] == counts[1]:
        return Aspect(UPDATES, sides[0], sides[1], "agrees")
    kind = None if evidence.other_batch else OtherRates  # With another batch, it is to be expected.
    return Aspect(UPDATES, sides[0], sides[1], "differs", kind, min(counts) + 1)
