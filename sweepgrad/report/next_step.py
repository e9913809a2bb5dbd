"""The command to run after reading a sweep's findings."""

import shlex
from dataclasses import dataclass

from sweepgrad.analysis.best import deliberate_faults
from sweepgrad.report.formats import short
from sweepgrad.results import SweepResult, unique
from sweepgrad.spec.environment import called_as

AN_AUDIT = "python -m sweepgrad audit torchrun --nproc_per_node 2 train.py"


@dataclass(frozen=True)
class NextStep:
    advice: str
    stored: str  # the command, as results hold it

    @property
    def command(self) -> str:
        return self.stored.replace("python -m sweepgrad", called_as(), 1)


def next_step(results: SweepResult) -> NextStep | None:
    """None if no cell has failed or differs."""
    cells = unique(results.cells + results.references + results.audits)
    if crashed := next((cell for cell in cells if cell.error and not cell.causes), None):
        command = shlex.join(["python", "-m", "sweepgrad", "logs", short(results.dir), crashed.id])
        return NextStep("read what the run that failed has printed", command)
    faulty = [cell for cell in unique(results.cells) if cell.causes]
    if not faulty:
        return None
    unplanned = [cell for cell in faulty if not deliberate_faults(cell)]
    if not unplanned:
        advice = "these cells have a setting that is wrong on purpose. To check your own script, audit it"
        return NextStep(advice, AN_AUDIT)
    is_a_bug = any(cause.kind == "bug" for cell in unplanned for cause in cell.causes)
    fix = "apply the fixes" if len(unplanned[0].causes) > 1 else "apply the fix"
    mend = fix if is_a_bug else f"if you did not mean to change the training, {fix}"
    if len(results.cells) == 1:
        return NextStep(f"{mend}, and run this again", results.command)
    return NextStep(f"{mend}, and run one of these cells again", unplanned[0].command)
