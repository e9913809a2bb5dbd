"""A run that is resumed from a checkpoint does not go on as the unbroken one: its weights, the optimizer's state, the
learning rate, the loss scale, an averaged copy or the next examples.
"""

from collections.abc import Iterator

from sweepgrad.diagnosis.checks.resume import OtherResume
from sweepgrad.diagnosis.evidence import Evidence
from sweepgrad.diagnosis.findings import Cause, Finding, as_measured
from sweepgrad.ledger.resumes import Subject

SCHEDULE = (
    "Save the scheduler's state_dict() after its step, build the scheduler before the optimizer's state is loaded, and "
    "load both. A rate that is set by hand needs the count of updates."
)
FIXES = {
    Subject.LOADING: "Load what the script saves, under the names that it saves. If it needs other words to resume, "
    "give those to --resume-with.",
    Subject.WEIGHTS: "Save the current weights, and load them on every rank with strict=True, into the model that the "
    "optimizer holds.",
    Subject.OPTIMIZER: "Save the optimizer's state_dict(), and load it on every rank. A distributed checkpoint fills "
    "only the state that exists, so take that from get_optimizer_state_dict().",
    Subject.SETTINGS: "Build the same parameter groups in both runs, and change none after loading.",
    Subject.RATE: SCHEDULE,
    Subject.SCHEDULER: SCHEDULE,
    Subject.SCALE: "Save and load the GradScaler's state_dict().",
    Subject.BUFFERS: "Save and load the model's whole state_dict(), and not only its parameters.",
    Subject.COPIES: "Save and load that copy too, with its count of updates.",
    Subject.EXAMPLES: "Save the epoch and the micro-batches done in it. On resuming, seed the shuffle with that epoch "
    "and skip as many. Where the loop draws its examples at random, save and load each rank's generator.",
    Subject.WINDOW: "Save right after an optimizer step, and go on with the count of micro-batches from there.",
    Subject.UPDATE: "Look for state that the checkpoint lacks: a counter, a buffer that is not persistent, a frozen "
    "layer, or train() and eval().",
    Subject.LENGTH: "Go on from the update or epoch after the one that was saved.",
}


def _explain(evidence: Evidence, difference: OtherResume) -> Iterator[Finding]:
    """A run that fails after another difference needs no fix of its own."""
    fixes = [FIXES[part.subject] for part in difference.parts if part.subject != Subject.LOADING]
    yield as_measured(difference, " ".join(dict.fromkeys(fixes)) or FIXES[Subject.LOADING])


CAUSE = Cause(
    id="resume_differs",
    kind="bug",
    check="resume",
    symptom="The loss jumps after a restart, or a job that was preempted ends worse than one that was not.",
    meaning=__doc__,
    fix="Save all of it after an optimizer step, and load it on every rank.",
    explains={OtherResume: _explain},
    changes_the_gradient=False,
)
