"""Which cells a round's failure costs, and which get another try."""

from collections import Counter
from collections.abc import Collection
from dataclasses import replace

from sweepgrad.folder import fit
from sweepgrad.folder.files import Json
from sweepgrad.folder.plan import Plan
from sweepgrad.folder.round import SPLIT_PHASE
from sweepgrad.jobs import failures
from sweepgrad.jobs.failures import Failure
from sweepgrad.jobs.job import Job

MOST_AGAIN = 2  # further tries that the ranks of one cell may ask for


class Blame:
    def __init__(self, job: Job, plan: Plan) -> None:
        self.job, self.store, self.plan = job, job.store, plan
        self.asked_again: Counter[str] = Counter()

    def record(self, failure: Failure, cells: list[str], provenance: Json, running: Collection[str] = ()) -> list[str]:
        """Returns the cells that have now failed. `cells` were the round's, and `running` are those of other rounds."""
        pending = [cell for cell in cells if self.store.cell(cell).record() is None]
        if not pending or (failure.cell not in pending and failure.cell and len(pending) < len(cells)):
            return []  # It came after that cell's record was written, so nothing was lost.
        cell = failure.cell if failure.cell in pending else pending[0]
        if self._prepare_another_try(failure, cell):
            return []
        folder, settings = self.store.cell(cell), self.plan.entries[cell].settings
        log = folder.log(failure.rank or 0) if failure.cell else self.job.log
        if settings.script and failure.cell and not failure.mismatch:
            failure = failures.with_output(failure, log)
        if self.job.slurm and failure.killed:
            failure = replace(failure, exception=f"{failure.exception} {failures.MORE_MEMORY}")
        alike = [cell] if failure.cell else pending
        if failure.of_the_task and not settings.script:
            waiting = (other for other in self.job.pending() if other not in running)
            alike = [other for other in waiting if self._task_of(other) == self._task_of(cell)]
        for other in alike:
            failure.record(self.store, other, log, provenance)
        return alike

    def _prepare_another_try(self, failure: Failure, cell: str) -> bool:
        """False if another would end the same way."""
        folder, entry = self.store.cell(cell), self.plan.entries[cell]
        if failure.again and self.asked_again[cell] < MOST_AGAIN:
            self.asked_again[cell] += 1
            return True
        if failure.phase == SPLIT_PHASE and not folder.too_large_file.exists():
            folder.too_large_file.touch()  # Killed while it held the whole batch: try again without.
            return True
        is_reference = failure.cell and entry.settings.task and entry.reference == cell
        if is_reference and (failure.killed or failure.out_of_memory):
            if failure.phase == fit.PHASE or fit.split_further(folder, entry.settings.batch, failure.killed):
                return True
            folder.fit_file.unlink(missing_ok=True)  # The next run may have more memory.
        return False

    def _task_of(self, cell: str) -> list[object]:
        settings = self.plan.entries[cell].settings
        keys = "task task_args seed device optimizer weight_decay schedule steps epochs num_workers"
        return [getattr(settings, key) for key in keys.split()]
