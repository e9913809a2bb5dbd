"""A check differs, and no other cause accounts for it. The evidence says where the runs part."""

from collections.abc import Iterator

from sweepgrad.diagnosis import wording
from sweepgrad.diagnosis.checks.gradient import NotFinite, OffTheReference, OffTheReplay, OffTheTwin
from sweepgrad.diagnosis.checks.step import Edited
from sweepgrad.diagnosis.evidence import Evidence
from sweepgrad.diagnosis.evidence.weighting import by_rank, equal_counts
from sweepgrad.diagnosis.findings import ANY, Cause, Finding, inferred, plainly

REPLACED = (
    "fully_shard makes new Parameter objects, so an attribute or a hook that was put on one before is gone, and a list "
    "still holds the old one."
)


NO_COUNT = "Look for a division, a logarithm or a spread that fails on a small batch, such as a mean over no labels."
EDITS = "Find what changes .grad between the last backward and this step, and let it do the same in every layout."


def _against_the_twin(evidence: Evidence, off: OffTheTwin) -> Iterator[Finding]:
    update, parting = off.found.update, evidence.parting
    if off.found.shares and (term := equal_counts(update)) and by_rank(term, update):
        yield inferred(off, "ranks with equal counts give their losses different weights", term.terms[0].site)
    elif update.edited:
        yield inferred(off, f"{off.text}; it was edited after the backwards", update.rows[0].site, EDITS)
    elif parting.same_first is False and parting.traced:
        text = f"{off.text}; for one micro-batch alone every module's output is the twin's, so they part in the loss"
        fix = f"Look at the terms that reach {wording.listed([part.name for part in off.found.out])}"
        fix += ": each must be divided by the number of micro-batches, and" if update.window > 1 else ":"
        yield inferred(off, f"{text} or its backward", fix=f"{fix} none may depend on the rank or the world size.")
    elif parting.same_last is False:
        text = f"{off.text}; the update's first micro-batch is computed as in one process, and its last is not"
        counts = ["the rank"] * (update.ranks > 1) + ["a count of micro-batches"] * (update.window > 1)
        yield inferred(off, text, fix=f"Look for what depends on {' or on '.join(counts)} in the forward or the loss.")
    else:
        yield inferred(off, off.text)


def _in_a_trial(evidence: Evidence, off: OffTheReplay) -> Iterator[Finding]:
    found = off.found
    if found.threshold is not None and found.got.any() and not any(row.clips for row in found.update.rows):
        text = "a gradient far above max_norm reached the optimizer unclipped"
        yield inferred(off, text, fix="Clip once, after the all-reduce and before the step.")
    else:
        yield inferred(off, off.text, fix=f"{REPLACED} Look for those first." if found.update.rows[0].sharded else "")


CAUSE = Cause(
    id="unexplained",
    kind="bug",
    check="gradient",
    symptom="Any.",
    meaning=__doc__,
    fix="Start where the runs part, and look for code that depends on the rank, the world size, the accumulation or "
    "the batch's shape. To narrow it down, change one key at a time from the reference.",
    explains={
        OffTheTwin: _against_the_twin,
        Edited: lambda _, edit: [inferred(edit, edit.text, fix=EDITS)],
        NotFinite: plainly(NO_COUNT),
        OffTheReplay: _in_a_trial,
        OffTheReference: plainly(unless=ANY),
    },
    fix_against="Look for what only one command has: a detach(), a hook, an edit of .grad, or a part of the "
    "forward that only some examples or later updates meet.",
)
