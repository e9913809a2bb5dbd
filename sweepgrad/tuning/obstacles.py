"""Why a layout cannot be a search's answer, however fast it is."""

import re
from typing import NamedTuple

from sweepgrad.analysis.tuning import Outcome
from sweepgrad.errors import OUT_OF_MEMORY
from sweepgrad.jobs import failures
from sweepgrad.results import CellResult, Failure
from sweepgrad.spec.values import size
from sweepgrad.tuning.space import Layout

# A record keeps only an error's text. The kernel and Slurm have their own ways to say it.
TOO_LARGE = re.compile(
    f"{OUT_OF_MEMORY.pattern}|too much memory|killed by SIGKILL|{failures.OUT_OF_MEMORY.pattern}", re.IGNORECASE
)
OF_A_PRECISION, OF_A_SPLIT = "precision_loss", "batch_dependent"  # causes that other layouts would meet again


class Obstacle(NamedTuple):
    outcome: Outcome
    reason: str


def in_its_run(layout: Layout, cell: CellResult, memory_limit: int | None) -> Obstacle | None:
    if cell.error:
        return Obstacle("too_large" if _ran_out_of_memory(cell.error) else "failed", cell.error.exception)
    if cell.verdict == "skipped":
        return Obstacle("skipped", cell.reason or "")
    if cell.config["accum_steps"] != layout.accum_steps:  # Only a reference splits its batch by itself.
        return Obstacle("too_large", "Its batch did not fit in memory.")
    if memory_limit and (peak := cell.peak_memory_bytes or 0) > memory_limit:
        return Obstacle("too_large", f"It took {size(peak)}, and memory_limit is {size(memory_limit)}.")
    return None


def in_its_verdict(cell: CellResult) -> Obstacle | None:
    if unused := next((remark for remark in cell.remarks if remark.id == "precision_unused"), None):
        return Obstacle("rejected", unused.text)
    if cell.verdict == "equivalent":
        return None
    if cell.causes:
        return Obstacle("rejected", f"{cell.causes[0].id}: {cell.causes[0].evidence}")
    return Obstacle("rejected", f"inconclusive: {cell.reason}")


def in_other_verdicts(layout: Layout, verified: dict[Layout, CellResult]) -> Obstacle | None:
    for other, cell in verified.items():
        if other.compile != layout.compile:  # A compiled layout's fault may be the compiler's.
            continue
        causes = {cause.id for cause in cell.causes}
        if OF_A_PRECISION in causes and layout.amp == other.amp != "fp32" and layout.parallel == other.parallel:
            return Obstacle("passed_over", f"Another layout with amp={other.amp} had {OF_A_PRECISION}.")
        splits_as_much = layout.world_size >= other.world_size and layout.accum_steps >= other.accum_steps
        if OF_A_SPLIT in causes and splits_as_much and other.world_size * other.accum_steps > 1:
            return Obstacle("passed_over", f"A layout that splits the batch no further was {OF_A_SPLIT}.")
    return None


def _ran_out_of_memory(error: Failure) -> bool:
    """A failure that is no rank's is the whole job's, and has the end of the job's log in place of a traceback."""
    job_log = error.traceback if error.rank is None else ""
    return bool(TOO_LARGE.search(f"{error.exception}\n{job_log}"))
