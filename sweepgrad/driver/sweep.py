"""The driver: plan a sweep, skip what is finished, submit the rest, follow it and say what came of it."""

import contextlib
import functools
import os
import shlex
import signal
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from sweepgrad import report, tracking
from sweepgrad.driver.plan import make_plan, unreachable
from sweepgrad.errors import BadInput
from sweepgrad.folder.files import Json, read_json, tail
from sweepgrad.folder.plan import Plan
from sweepgrad.folder.reader import Results
from sweepgrad.folder.store import Store
from sweepgrad.jobs import slurm, watch
from sweepgrad.jobs.failures import Failure
from sweepgrad.jobs.job import Job, load_jobs
from sweepgrad.report import terminal
from sweepgrad.report.progress import Progress
from sweepgrad.spec import inputs
from sweepgrad.spec.cell import Cell

INTERRUPTED = 130


@dataclass(frozen=True)
class Options:
    """What is set for a sweep as a whole."""

    strict: bool
    dry_run: bool
    detach: bool
    hang_timeout_s: float
    checkpoint_every_s: float
    wandb: Json


class Placement(Protocol):
    """A launcher's part: where and how jobs run."""

    poll_seconds: float

    def check(self, cells: Sequence[Cell], store: Store, options: Options) -> None:
        """Raises BadInput for what cannot run there."""

    def group(self, plan: Plan, cells: list[str], new_job: Callable[..., Job]) -> list[Job]: ...

    def describe(self, plan: Plan, jobs: list[Job]) -> str: ...

    def submit(self, plan: Plan, jobs: list[Job]) -> None:
        """All of them or none: raises BadInput with nothing left queued."""

    def active(self, jobs: Sequence[Job]) -> dict[str, str]: ...

    def crash(self, job: Job) -> str | None:
        """The last words of a job that ended with cells left; None if someone stopped it on purpose."""

    def leave(self, jobs: Sequence[Job]) -> str:
        """The driver is going early. Returns what to tell the user."""


def run_sweep(
    cells: Sequence[Cell],
    defaults: Cell,
    options: Options,
    store: Store,
    placement: Placement,
    command: str,
    where: str,
) -> int:
    """Returns the exit status. `where` holds the overrides that chose the launcher."""
    placement.check(cells, store, options)
    if options.strict and options.detach:
        terminal.warn("strict=true judges nothing until the jobs end. Then run the same command without detach.")
    _check_folder(store)
    wandb = tracking.resolve(options.wandb)
    plan = make_plan(cells, defaults, store, wandb, command, where)
    for key in unreachable(cells, defaults):
        terminal.warn(f"{key} does not reach the script, which has no placeholder for it.")
    if options.dry_run:
        sweep = Sweep(store, plan, options, placement)
        todo = sweep.todo()
        queued = {cell for job in sweep.jobs for cell in job.cells if not store.cell(cell).record()}
        terminal.print_plan(plan, todo, queued, placement.describe(plan, sweep.group(todo)))
        return 0
    with store.lock("driver", wait=False) as taken:
        if not taken:
            raise BadInput(
                f"hydra.sweep.dir={store.path} is in use by another sweepgrad. Wait for it, watch it with "
                f"`sweepgrad status`, or choose another folder."
            )
        if store.plan_file.exists() and store.plan().nonce != plan.nonce:  # Another driver came and went just now.
            plan = make_plan(cells, defaults, store, wandb, command, where)
        return Sweep(store, plan, options, placement).run()


def _check_folder(store: Store) -> None:
    nearest = next(path for path in (store.path, *store.path.parents) if path.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise BadInput(
            f"hydra.sweep.dir={store.path}: {nearest} is not a folder that you can write to. Choose another."
        )
    if any(tag in str(store.path) for tag in ("%j", "%t", "%A", "%a")):
        raise BadInput(f"hydra.sweep.dir={store.path}: submitit would replace the % and its letter. Leave out the %.")
    ours = store.plan_file.exists() or (store.path / "locks").exists()
    for path in (store.results_file, store.report_file, store.summary_file, store.jobs):
        if path.exists() and not ours:
            raise BadInput(
                f"hydra.sweep.dir={store.path} holds a {path.name} that is not a sweep's. Choose another folder."
            )


class Sweep:
    def __init__(self, store: Store, plan: Plan, options: Options, placement: Placement) -> None:
        self.store, self.plan, self.options, self.placement = store, plan, options, placement
        earlier = [job for job in load_jobs(store) if job.slurm]  # A local job does not outlive its driver.
        try:
            still_queued = watch.active(earlier)
        except slurm.SlurmError as error:
            raise BadInput(
                f"{store.path} has Slurm jobs that may still run, and {error}. Try on a login node."
            ) from None
        live = [job for job in earlier if job.name in still_queued and not job.state().get("cancelled")]
        self.jobs = [job for job in live if set(job.cells).intersection(plan.runnable)]
        cancel = f"`sweepgrad cancel {shlex.quote(terminal.short(store.path))}`"
        if self.jobs:
            terminal.warn(
                f"Jobs that are already queued keep their Slurm settings. To change those, first run {cancel}."
            )
        if len(live) > len(self.jobs):
            terminal.warn(f"Slurm jobs of an earlier grid are still queued in this folder. {cancel} ends them too.")

    def todo(self, retry: bool = True) -> list[str]:
        """Cells with no result and no job, ordered so that those which share a task and a layout come together."""
        records = {cell: self.store.cell(cell).record() for cell in self.plan.runnable}
        taken = {cell for job in self.jobs for cell in job.cells}  # Even a failed one: its job would take it up again.
        stamps: dict[str, str | None] = {}

        def stands(record: Json | None) -> bool:
            outdated = record and (record.get("error") or inputs.changed(record.get("inputs", {}), stamps))
            return bool(record) and not (retry and outdated)

        todo = [cell for cell, record in records.items() if cell not in taken and not stands(record)]

        def place(cell: str) -> tuple[object, ...]:
            entry = self.plan.entries[cell]
            s = entry.settings
            task = (s["device"], entry.source, repr(s["task_args"]), s["seed"])
            return (
                s["world_size"],
                task,
                s["accum_steps"],
                s["effective_batch"],
                s["micro_batch"] or 0,
                s["amp"] != "fp32",
                s["amp"],
            )

        return sorted(todo, key=place)

    def group(self, cells: list[str]) -> list[Job]:
        def new_job(cells: list[str], threads: int) -> Job:
            timing = self.options.hang_timeout_s, self.options.checkpoint_every_s
            return Job(str(self.store.path), os.getcwd(), cells, threads, *timing)

        return self.placement.group(self.plan, cells, new_job) if cells else []

    def run(self) -> int:
        todo, attached = self.todo(), len(self.jobs)
        if self.store.plan_file.exists() and (gone := set(self.store.plan().cells) - set(self.plan.cells)):
            terminal.warn(
                f"The results will leave out {len(gone)} of this folder's cells, which have other settings or code. "
                "Their files are kept."
            )
        self.store.save_plan(self.plan)
        results = Results(self.store, self.plan)
        try:
            self._submit(todo)
            terminal.print_start(self.store, self.plan, len(todo), attached)
            for line in tracking.start(self.store, self.plan):
                terminal.say(line)
            if self.options.detach:
                report.write_files(results)
                terminal.say(self.placement.leave(self.jobs))
                return 0
            self._follow(results)
        except KeyboardInterrupt:
            for number in (signal.SIGINT, signal.SIGTERM):  # What is left is short, and must not be cut off.
                signal.signal(number, signal.SIG_IGN)
            terminal.say("\n" + self.placement.leave(self.jobs))
            report.write_files(Results(self.store, self.plan))
            return INTERRUPTED
        except OSError:
            self.placement.leave(self.jobs)
            raise
        document = report.write_files(results)
        terminal.print_results(self.store, document, {}, tracking.conclude(self.store, self.plan))
        return exit_status(document, self.options.strict)

    def _submit(self, cells: list[str]) -> None:
        stamps: dict[str, str | None] = {}
        for folder in map(self.store.cell, cells):
            folder.record_file.unlink(missing_ok=True)
            if inputs.changed(read_json(folder.inputs_file) or {}, stamps):
                folder.start_over()
        if jobs := self.group(cells):
            self.jobs += jobs
            self.placement.submit(self.plan, jobs)

    def _follow(self, results: Results) -> None:
        states, asked = {job.name: "starting" for job in self.jobs}, 0.0
        with Progress(results) as progress:
            while self.jobs:
                if time.monotonic() - asked > self.placement.poll_seconds:
                    with contextlib.suppress(slurm.SlurmError):  # A busy controller is no reason to give up.
                        states, asked = self.placement.active(self.jobs), time.monotonic()
                    for job in [job for job in self.jobs if job.name not in states]:
                        self.jobs.remove(job)
                        self._settle(job)
                        states |= {
                            new.name: "starting" for new in self.jobs if new.name not in states and not new.state()
                        }
                progress.update(functools.partial(watch.activity, self.jobs, states), force=not self.jobs)
                time.sleep(0.05 * bool(self.jobs))

    def _settle(self, job: Job) -> None:
        """If a job died as a whole, it cost the cell that it was running, and the rest are submitted again."""
        left = [cell for cell in job.cells if self.store.cell(cell).record() is None]
        words = self.placement.crash(job) if left and not job.state().get("cancelled") else None
        if words is None:
            return
        running = (job.heartbeat() or {}).get("cell")
        exception = (
            "The job died while it ran this cell." if running in left else "The job died before it ran this cell."
        )
        failure = Failure(running, None, exception, "\n".join(filter(None, [words, tail(job.log, 8)])))
        progressed = len(left) < len(job.cells)
        for cell in [running] if running in left else [] if progressed else left:
            failure.record(self.store, cell, job.log)
        self._submit([cell for cell in self.todo(retry=False) if cell in left])


def exit_status(document: Json, strict: bool) -> int:
    verdicts = {cell["verdict"] for cell in document["cells"]}
    if verdicts & {"failed", None}:
        return 1
    return 3 if strict and verdicts - {"equivalent", "skipped"} else 0
