"""Something beside the optimizer's parameters differs between ranks or from the reference's: buffers, an averaged copy
of the model, train or eval mode.
"""

from collections.abc import Iterator

from sweepgrad.diagnosis.checks.state import FrozenByRank, InEvalMode, OtherState
from sweepgrad.diagnosis.evidence import Evidence
from sweepgrad.diagnosis.findings import Cause, Finding, as_measured, plainly

# Other weights or other activations leave other state behind.
UPSTREAM = ("effective_batch", "batch_dependent", "ranks_not_synced", "uneven_window", "update_differs")
ONE_SEED = "Build it under one seed on all ranks, load it from one file, or broadcast rank 0's weights."
TRAIN = "Call model.train() on every rank after an evaluation, before training goes on."


def _moved(evidence: Evidence, state: OtherState) -> Iterator[Finding]:
    fix = "Update this copy once for each optimizer step, right after it, and alike in every layout."
    yield as_measured(state, "" if state.buffer or evidence.against else fix, UPSTREAM)


CAUSE = Cause(
    id="state_differs",
    kind="bug",
    check="state",
    symptom="The averaged model or an evaluation is worse, though the training loss is the same.",
    meaning=__doc__,
    fix="Change this state once for each optimizer step, and from all ranks' examples. If a forward "
    "changes it by design, as spectral norm does, it follows the number of micro-batches.",
    explains={
        FrozenByRank: plainly(ONE_SEED, ("ranks_not_synced",)),
        InEvalMode: plainly(TRAIN),
        OtherState: _moved,
    },
    fix_against="Update this as the other command does: as often, and with the same decay or momentum.",
)
