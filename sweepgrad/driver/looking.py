"""Run the looks from which a pasted command is read, and hand those that are whole runs to the sweep's cells."""

from collections.abc import Callable
from dataclasses import replace

from sweepgrad.command.looks import Looks
from sweepgrad.driver.plan import NO_WANDB, make_plan
from sweepgrad.folder.plan import Plan
from sweepgrad.folder.store import CellFolder, Store
from sweepgrad.jobs import threads
from sweepgrad.jobs.job import Job
from sweepgrad.spec.cell import Cell
from sweepgrad.spec.launchers import LocalKeys
from sweepgrad.spec.request import Request

Prepare = Callable[[Job], None]


class Looking:
    def __init__(self, request: Request, finish: Callable[[Request, Store, Plan, Prepare], None]) -> None:
        """`finish` runs a plan to its end."""
        self.request, self.finish = request, finish
        self.store = Store(Store(request.folder).looks)
        self.looks = Looks(self._run, may_be_whole=_a_look_can_be_a_main_run(request))
        self._on_ranks: tuple[int, CellFolder] | None = None  # the latest look that had several, and how many

    def hand_over(self, plan: Plan, job: Job) -> None:
        job.two_commands = list(map(vars, self.looks.two_commands))
        runs = {cell: self.looks.main_run_of(plan.entries[cell].settings) for cell in job.cells}
        job.looks = {cell: str(run.path) for cell, run in runs.items() if run}

    def _run(self, cell: Cell) -> CellFolder:
        request = replace(self.request, cells=[cell], brief=True)
        plan = make_plan(request, self.store, NO_WANDB)
        (name,) = plan.cells
        entries = plan.entries | {name: replace(plan.entries[name], reference=None)}
        plan = replace(plan, entries=entries, best_by=None, baseline=None)  # Those are about the sweep's cells.

        def prepare(job: Job) -> None:
            job.two_commands = list(map(vars, self.looks.two_commands))
            if job.local and cell.world_size == 1 and self._on_ranks:
                job.threads = threads.for_one_process(job.threads, *self._on_ranks)

        self.finish(request, self.store, plan, prepare)
        folder = self.store.cell(name)
        if folder.record() is None and not entries[name].skipped:
            raise KeyboardInterrupt  # Its job was cancelled.
        if cell.world_size > 1:
            self._on_ranks = cell.world_size, folder
        return folder


def _a_look_can_be_a_main_run(request: Request) -> bool:
    """A look is always protected and samples no system metrics. On Slurm, `detach` must not wait for a whole run."""
    cell, options = request.cells[0], request.options
    is_alike = (cell.files, cell.network) == ("protect", "read") and not options.wandb.system_metrics
    is_an_audit = len(request.cells) == 1 and cell.is_pasted and not cell.is_plain and options.reference != "none"
    return is_alike and is_an_audit and isinstance(request.launcher, LocalKeys)
