"""An update begins with an earlier gradient still in `.grad`."""

from collections.abc import Iterator

from sweepgrad.diagnosis.evidence import Course, Evidence
from sweepgrad.diagnosis.evidence.update import Update, last_clearing
from sweepgrad.diagnosis.verdict import Cause, Finding
from sweepgrad.ledger import Mark


def find(evidence: Evidence) -> Iterator[Finding]:
    for update, _ in evidence.flows:
        for row, backwards in zip(update.rows, update.backwards, strict=True):
            if backwards and backwards[0].before.any() and not last_clearing(row):
                text = f"update {update.step} began with an earlier gradient still in .grad"
                yield Finding(text, update.step, row.site, _fix(evidence))
                return
    for course in evidence.courses[:1]:
        yield from _from_another_loss(evidence, course)


def _from_another_loss(evidence: Evidence, course: Course) -> Iterator[Finding]:
    """Between two steps of one process, what another optimizer's loss leaves behind is cleared before it counts."""

    def sites(update: Update) -> list[str]:
        return [backward.anothers_site for backward in update.backwards[0] if backward.anothers_site]

    for comparison in evidence.suspects if not any(map(sites, course.twin_updates)) else ():
        for site in sites(comparison.update)[:1]:
            text = "another optimizer's loss added its gradient to this one's sum, where one process clears it in time"
            fix = (
                "Keep this backward to its own network: pass inputs=, or turn off the other's requires_grad meanwhile."
            )
            yield Finding(text, comparison.update.step, site, fix)


def _fix(evidence: Evidence) -> str:
    if evidence.uses("master weights"):
        return "The optimizer steps copies of the weights. Clear both: optimizer.zero_grad() and model.zero_grad()."
    events = (event for update, _ in evidence.flows for event in update.rows[0].events)
    site = next((event.site for event in events if isinstance(event, Mark) and event.what == "clear"), None)
    if site is None:
        return ""
    return f"The zero_grad() at {site.partition(' > ')[0]} does not follow every step. Let it, a skipped one too."


CAUSE = Cause(
    id="gradients_not_cleared",
    kind="bug",
    check="step",
    symptom="The gradient norm climbs.",
    meaning=__doc__,
    fix="Call optimizer.zero_grad() once after every step, a skipped one too.",
    find=find,
)
