"""Some micro-batches' gradients are cleared before the step."""

from collections.abc import Iterator

from sweepgrad.diagnosis.evidence import Evidence, windows
from sweepgrad.diagnosis.evidence.update import between, last_clearing
from sweepgrad.diagnosis.verdict import Cause, Finding
from sweepgrad.ledger import Mark


def find(evidence: Evidence) -> Iterator[Finding]:
    for update, _ in evidence.flows:
        for row in () if windows.is_left_over_from_an_epoch(update) or update.never_reduced else update.rows:
            if lost := last_clearing(row):
                later = between(row, row.backwards[lost - 1], None)
                site = next((e.site for e in later if isinstance(e, Mark) and e.what == "clear"), None)
                text = f"the gradient of {lost} of {len(row.backwards)} micro-batches was cleared before the step"
                plain = " > " not in (row.site or "") and site is not None
                fix = "Move this line to just after the optimizer's step, so that it runs once for each update."
                yield Finding(text, update.step, site, fix if plain else "")
                return


CAUSE = Cause(
    id="gradients_dropped",
    kind="bug",
    check="step",
    symptom="Accumulation changes nothing, or adds noise.",
    meaning=__doc__,
    fix="Clear gradients only after the optimizer has stepped. Under Accelerate, call optimizer.zero_grad() after"
    " optimizer.step(), and never model.zero_grad().",
    find=find,
)
