"""An update begins with an earlier gradient still in `.grad`."""

from collections.abc import Iterator

from sweepgrad.diagnosis.checks.gradient import OffTheTwin
from sweepgrad.diagnosis.checks.step import NotCleared
from sweepgrad.diagnosis.evidence import Evidence
from sweepgrad.diagnosis.evidence.update import Update
from sweepgrad.diagnosis.findings import Cause, Finding, as_measured
from sweepgrad.ledger import Mark


def _left_over(evidence: Evidence, left: NotCleared) -> Iterator[Finding]:
    yield as_measured(left, _fix(evidence))


def _from_another_loss(evidence: Evidence, off: OffTheTwin) -> Iterator[Finding]:
    """Between two steps of one process, what another optimizer's loss leaves behind is cleared before it counts."""
    sites = _other_losses(off.found.update)
    if sites and not any(map(_other_losses, evidence.courses[0].twin_updates)):
        text = "another optimizer's loss added its gradient to this one's sum, where one process clears it in time"
        fix = "Keep this backward to its own network: pass inputs=, or turn off the other's requires_grad meanwhile."
        yield Finding(text, off.step, sites[0], fix)


def _other_losses(update: Update) -> list[str]:
    return [backward.anothers_site for backward in update.backwards[0] if backward.anothers_site]


def _fix(evidence: Evidence) -> str:
    if evidence.uses("master weights"):
        return "The optimizer steps copies of the weights. Clear both: optimizer.zero_grad() and model.zero_grad()."
    if evidence.courses and evidence.courses[0].updates[0].by_hand:
        return "Clear every .grad once after the weights are changed, as model.zero_grad() does."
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
    explains={NotCleared: _left_over, OffTheTwin: _from_another_loss},
)
