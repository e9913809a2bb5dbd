"""An update begins with an earlier gradient still in `.grad`."""

from collections.abc import Iterator

from sweepgrad.diagnosis.evidence import Evidence
from sweepgrad.diagnosis.evidence.update import last_clearing
from sweepgrad.diagnosis.verdict import Cause, Finding
from sweepgrad.ledger import Mark


def find(evidence: Evidence) -> Iterator[Finding]:
    for update, _ in evidence.flows:
        for row, backwards in zip(update.rows, update.backwards, strict=True):
            if backwards and backwards[0].before.any() and not last_clearing(row):
                text = f"update {update.step} began with an earlier gradient still in .grad"
                yield Finding(text, update.step, row.site, _fix(evidence))
                return


def _fix(evidence: Evidence) -> str:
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
