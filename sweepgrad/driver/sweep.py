"""Run a sweep: plan it, keep the cells that are finished, submit the rest, and follow them to their end."""

import contextlib
import functools
import os
import shlex
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from sweepgrad import command, report, tracking
from sweepgrad.analysis import baseline, best
from sweepgrad.analysis.reader import Reader
from sweepgrad.driver import gpus, head_start, plain_runs
from sweepgrad.driver.local import Local
from sweepgrad.driver.looking import Looking, Prepare
from sweepgrad.driver.placement import Placement
from sweepgrad.driver.plan import NO_WANDB, make_plan
from sweepgrad.driver.slurm import Slurm
from sweepgrad.errors import BadInput, require_linux
from sweepgrad.folder import older, provenance
from sweepgrad.folder.files import delete, tail
from sweepgrad.folder.plan import Plan
from sweepgrad.folder.store import Store
from sweepgrad.jobs import slurm, watch
from sweepgrad.jobs.failures import LOG_LINES, Failure
from sweepgrad.jobs.job import Job, load_jobs
from sweepgrad.report.formats import short
from sweepgrad.report.progress import Progress
from sweepgrad.results import SweepResult
from sweepgrad.spec import inputs, reach
from sweepgrad.spec.cell import KEYS
from sweepgrad.spec.launchers import SlurmKeys
from sweepgrad.spec.request import INSIDE_A_RANK, Request
from sweepgrad.spec.values import counted

PAUSE_S = 0.05  # between checks on the jobs
PAUSE_IN_A_LOOK_S = 0.01  # The next run of the script waits for the driver.
SHORT_LOOK_S = 5  # After this long, the longer pause no longer matters.
JOBS_THAT_DOUBLE_THE_PAUSE = 100  # between two calls to Slurm, whose answers grow with the jobs
LOOKED_AT = 16  # of the cells that are due first, for one that has ended
FILES_WAIT_S = 120  # for the files of a job that has ended well. NFS may hide them for a minute.


@dataclass(frozen=True)
class Listener:
    """Where the driver's messages go. The command line prints them, and `sweepgrad.run` logs them."""

    say: Callable[[str], None]
    warn: Callable[[str], None]
    progress: Callable[[Reader], Progress]


@dataclass(frozen=True)
class Outcome:
    results: SweepResult  # After a dry run or with `detach`, the cells that are still to run have no verdict.
    links: list[str]  # lines that say where the W&B runs are


def run(request: Request, listener: Listener) -> Outcome:
    """Raises BadInput before anything runs. On KeyboardInterrupt it stops local jobs, writes the report, and raises."""
    with contextlib.closing(_placement(request)) as placement:
        return _run(request, placement, listener)


def _run(request: Request, placement: Placement, listener: Listener) -> Outcome:
    options, store = request.options, Store(request.folder)
    set_by_hand = {key for cell in request.cells for key in KEYS if getattr(cell, key) != KEYS[key].default}
    best.check(options.best_by)
    request, looking = _with_its_commands_read(plain_runs.with_defaults(request), placement, listener)
    placement.check(request, listener.warn)
    if options.strict and options.detach:
        listener.warn("strict=true judges nothing until the jobs end. Then run the same command without detach.")
    if options.memory_limit:
        listener.warn("memory_limit has no effect on a sweep. It is for `sweepgrad tune`.")
    store.check_usable()
    wandb = tracking.resolve(options.wandb, listener.warn)
    plan = make_plan(request, store, wandb)
    baseline.pinned(plan)
    for key in filter(set_by_hand.__contains__, reach.unreachable(request.cells)):
        listener.warn(f"{key} does not reach the script, which has no placeholder for it.")
    if options.dry_run:
        return Sweep(store, plan, request, placement, listener).preview()
    with as_the_only_driver(store):
        if store.plan_file.exists() and store.plan().nonce != plan.nonce:  # Another driver came and went just now.
            plan = make_plan(request, store, wandb)
        return Sweep(store, plan, request, placement, listener, functools.partial(looking.hand_over, plan)).run()


def read(request: Request, listener: Listener) -> Request:
    """The same request, with placeholders in each pasted command."""
    with contextlib.closing(_placement(request)) as placement:
        return _with_its_commands_read(request, placement, listener)[0]


def _with_its_commands_read(request: Request, placement: Placement, listener: Listener) -> tuple[Request, Looking]:
    store, looking = Store(request.folder), Looking(request, functools.partial(_finish_a_look, placement, listener))
    if not command.is_to_be_read(request):
        return request, looking
    store.check_usable()
    try:
        return command.read(request, looking.looks, gpus.count, listener.say), looking
    except BaseException as error:
        delete(store.spares)
        if isinstance(error, KeyboardInterrupt):
            listener.say("\nStopped while the command was being read.")
        raise


def check(request: Request, warn: Callable[[str], None]) -> Plan:
    """Raises BadInput for a task, a launcher or a folder that `run` would refuse. The plan has no W&B."""
    store = Store(request.folder)
    _placement(request).check(request, warn)
    store.check_usable()
    return make_plan(request, store, NO_WANDB)


def run_quietly(request: Request, listener: Listener) -> SweepResult:
    """Runs cells that only serve another sweep, with no report and no W&B."""
    store, plan = Store(request.folder), check(request, listener.warn)
    with as_the_only_driver(store), contextlib.closing(_placement(request)) as placement:
        helper = Sweep(store, plan, request, placement, listener)
        helper.finish_quietly()
        return helper.reader.results()


def _placement(request: Request) -> Placement:
    if os.environ.get(INSIDE_A_RANK):
        raise BadInput(
            "A sweep was started by code that a sweep is running. Put the call to sweepgrad.run() under "
            '`if __name__ == "__main__":`, so that importing the task does not start it.'
        )
    if not request.options.dry_run:
        require_linux()
    if isinstance(request.launcher, SlurmKeys):
        head_start.dismiss()
        return Slurm(request.launcher)
    return Local(request.launcher)


def _finish_a_look(
    placement: Placement, listener: Listener, request: Request, store: Store, plan: Plan, prepare: Prepare
) -> None:
    def ignore(message: str) -> None:
        """A look's own warnings would only mislead."""

    placement.check(request, ignore)
    store.check_usable()
    with as_the_only_driver(store):
        Sweep(store, plan, request, placement, Listener(ignore, ignore, listener.progress), prepare).finish_quietly()


@contextlib.contextmanager
def as_the_only_driver(store: Store, lock: str = "driver") -> Iterator[None]:
    with store.lock(lock, wait=False) as taken:
        if not taken:
            raise BadInput(
                f"hydra.sweep.dir={store.path} is in use by another sweepgrad. Wait for it, watch it with "
                f"`sweepgrad status`, or choose another folder."
            )
        yield


class Sweep:
    def __init__(
        self,
        store: Store,
        plan: Plan,
        request: Request,
        placement: Placement,
        listener: Listener,
        prepare: Prepare = lambda job: None,
    ) -> None:
        """`prepare` may change each job before it is submitted."""
        self.store, self.plan, self.placement, self.listener = store, plan, placement, listener
        self.prepare = prepare
        self.options, self.variables = request.options, request.launcher.env_set
        self.tried, self.grows = request.tried, request.grows
        self._left_out = f"; exclude left out {request.left_out}" if request.options.exclude else ""
        self._warn_once = functools.cache(listener.warn)
        self.reader = Reader(store, plan)
        self.jobs: list[Job] = []  # those that run or wait

    def preview(self) -> Outcome:
        """Says what `run` would do with each cell, and which jobs it would submit."""
        self._reattach()
        todo, cells = self._todo(), list(dict.fromkeys(self.plan.audits + self.plan.all_cells))
        fates = {cell: "skip" if self.plan.entries[cell].skipped else "keep" for cell in cells}
        fates |= dict.fromkeys(todo, "run")
        fates |= {cell: "wait" for job in self.jobs for cell in job.cells if not self.store.cell(cell).record()}
        lines = [f"{cell}  {fates[cell]:<4}  {self.plan.label(cell)}" for cell in cells]
        total = f"Dry run: {len(todo)} of {len(cells)} cells would run{self._left_out}. Nothing was written."
        self.listener.say("\n".join([*lines, "", self.placement.describe(self.plan, self._group(todo)), total]))
        return Outcome(Reader(self.store, self.plan, outdated=set(todo)).results(), [])

    def run(self) -> Outcome:
        self._reattach()
        todo, attached = self._todo(), len(self.jobs)
        if not todo and not self.jobs:  # Looks may have left some, and a job would have deleted them at its end.
            delete(self.store.spares)
        earlier = set(self.store.plan().cells) if self.store.plan_file.exists() else set()
        if (gone := earlier - self.plan.asked) and not self.grows:
            self.listener.warn(
                f"The results will leave out {len(gone)} of this folder's cells, which have other settings or code. "
                "Their files are kept."
            )
        self.store.save_plan(self.plan)
        provenance.note(self.store, self.plan)
        try:
            self._submit(todo)
            for line in [self._opening(len(todo), attached), *tracking.start(self.store, self.plan)]:
                self.listener.say(line)
            if held := sum(bool(job.held_by) for job in self.jobs):
                self.listener.say(
                    f"The site limits queued jobs, so {counted(held, 'job')} will be submitted as places come free. "
                    "This command must run until then. A larger hydra.launcher.cells_per_job makes fewer jobs."
                )
            if self.options.detach:
                self._follow(until=lambda: not any(job.held_by for job in self.jobs))
                results = report.write_files(self.reader)
                self.listener.say(self.placement.leave(self.jobs))
                return Outcome(results, [])
            self._follow(until=self._best_by_names_nothing(todo))
        except KeyboardInterrupt:
            self.listener.say("\n" + self.placement.leave(self.jobs))
            report.write_files(self.reader)
            raise
        except BadInput:
            self.listener.say(self.placement.leave(self.jobs))
            report.write_files(self.reader)
            raise
        except BaseException:  # The program that called may live on, and local jobs must not.
            self.placement.leave(self.jobs)
            raise
        results = report.write_files(self.reader)
        if results.why_no_best and not self.grows:
            self.listener.warn(f"best_by={self.plan.best_by} names no setting: {results.why_no_best}")
        return Outcome(results, tracking.conclude(self.store, self.plan))

    def _best_by_names_nothing(self, todo: list[str]) -> Callable[[], bool]:
        """To be asked while the jobs run. It raises BadInput if the first cell shows that the rest are no use."""
        waiting = [cell for cell in todo if cell in self.plan.asked] if self.plan.best_by and not self.grows else []

        def look() -> bool:
            ended = next((cell for cell in waiting[:LOOKED_AT] if self.store.cell(cell).record_file.exists()), None)
            if ended is None or len(waiting) == 1:
                return False
            waiting.remove(ended)
            if (result := self.reader.cell(ended)).loss is None:  # It may not have come as far as evaluating.
                return False
            waiting.clear()
            if why := best.why_not_in(result, str(self.plan.best_by)):
                if best.all_report_alike(self.plan):
                    raise BadInput(f"best_by={self.plan.best_by}: {why} The sweep was stopped.")
                self.listener.warn(f"best_by={self.plan.best_by}: {why} Other cells may report it.")
            return False

        return look

    def finish_quietly(self) -> None:
        """With no report and no W&B."""
        self._reattach()
        self.store.save_plan(self.plan)
        try:
            self._submit(self._todo())
            self._follow()
        except BaseException:
            left = self.placement.leave(self.jobs)
            if any(job.slurm for job in self.jobs):
                self.listener.say("\n" + left)
            raise

    def _opening(self, todo: int, attached: int) -> str:
        text = counted(len(self.plan.cells), "cell")
        if added := len(set(self.plan.references) - self.plan.asked):
            text += f" and {counted(added, 'reference')}"
        if audits := {self.plan.entries[cell].audit for cell in self.plan.cells} - {None}:
            text += f" and {counted(len(audits), 'short audit')}"
        text += self._left_out
        if attached:
            text += f"; reattached to {counted(attached, 'Slurm job')}"
        if todo < len(self.plan.runnable):
            text += f"; {todo} to run"
        question = f"Question: {self.plan.question}\n" if self.plan.question else ""
        return f"{question}{text}, in {short(self.store.path)}"

    def _reattach(self) -> None:
        """Takes over the Slurm jobs that an earlier driver left in this folder. A local job ends with its driver."""
        earlier = [replace(job, held_by=None) for job in load_jobs(self.store) if job.slurm]
        try:
            still_queued = watch.active(earlier)
        except slurm.SlurmError as error:
            raise BadInput(
                f"{self.store.path} has Slurm jobs that may still run, and {error}. Try on a login node."
            ) from None
        live = [job for job in earlier if job.name in still_queued and not job.state().get("cancelled")]
        wanted = set(self.plan.runnable)
        self.jobs = [job for job in live if wanted.intersection(job.cells)]
        cancel = f"`sweepgrad cancel {shlex.quote(short(self.store.path))}`"
        if self.jobs:
            self.listener.warn(
                f"Jobs that are already queued keep their Slurm settings. To change those, first run {cancel}."
            )
        if len(live) > len(self.jobs):
            self.listener.warn(
                f"Slurm jobs of an earlier grid are still queued in this folder. {cancel} ends them too."
            )

    def _todo(self, retry: bool = True) -> list[str]:
        """Cells with no result and no job. With `retry`, also those that failed or whose data files have changed."""
        taken = {cell for job in self.jobs for cell in job.cells}  # Even a failed one: its job would take it up again.
        stamps: dict[tuple[str, str, str], bool] = {}
        last_edit = functools.cache(lambda: older.last_edit_of_settings(Path.cwd()))

        def is_due(cell: str) -> bool:
            folder = self.store.cell(cell)
            if (record := folder.record()) is None:
                return True
            if not retry or cell in self.tried:
                return False
            if record.get("error") or inputs.changed(folder.inputs(), stamps):
                return True
            # An older release did not note which settings files a script read, so any that is newer may be one.
            is_older = self.plan.entries[cell].settings.script and not record.get("traced")
            return bool(is_older) and last_edit() > record["finished_at"]

        return sorted((cell for cell in self.plan.runnable if cell not in taken and is_due(cell)), key=self._order)

    def _order(self, cell: str) -> tuple[object, ...]:
        """Cells that share a task and a layout come together, so that their ranks can reuse what they have made."""
        entry = self.plan.entries[cell]
        keys = entry.settings
        task = (keys.device, entry.source, repr(keys.task_args), keys.seed)
        batch = (keys.accum_steps, keys.effective_batch, keys.micro_batch or 0)
        return keys.is_plain, keys.world_size, task, batch, keys.amp != "fp32", keys.amp

    def _group(self, cells: list[str]) -> list[Job]:
        has_scripts = any(self.plan.entries[cell].settings.script for cell in cells)
        stamps = inputs.stamps_of_variables() if has_scripts else {}

        def new_job(cells: list[str], threads: int) -> Job:
            timing = self.options.hang_timeout_s, self.options.checkpoint_every_s
            folder = str(self.store.path)
            return Job(folder, os.getcwd(), cells, threads, *timing, variables=self.variables, variable_stamps=stamps)

        return self.placement.group(self.plan, cells, new_job) if cells else []

    def _submit(self, cells: list[str]) -> None:
        stamps: dict[tuple[str, str, str], bool] = {}
        for folder in map(self.store.cell, cells):
            folder.record_file.unlink(missing_ok=True)
            if inputs.changed(folder.inputs(), stamps):
                folder.start_over()
        if jobs := self._group(cells):
            for job in jobs:
                self.prepare(job)
            self.jobs += jobs
            self.placement.submit(self.plan, jobs)

    def _follow(self, until: Callable[[], bool] = lambda: False) -> None:
        states, next_check, began = {job.name: "starting" for job in self.jobs}, 0.0, time.monotonic()
        with self.listener.progress(self.reader) as progress:
            while self.jobs and not until():
                if time.monotonic() > next_check:
                    states = self.placement.active(self.jobs)
                    for job in list(self.jobs):
                        self._warn_of_unused_gpus(job)
                        if job.name not in states:
                            self.jobs.remove(job)
                            self._settle(job)
                    next_check = time.monotonic() + self.placement.poll_seconds * (
                        1 + len(self.jobs) / JOBS_THAT_DOUBLE_THE_PAUSE
                    )
                progress.update(functools.partial(watch.activity, self.jobs, states), force=not self.jobs)
                if self.jobs:
                    is_short = self.jobs[0].waits_for_another and time.monotonic() - began < SHORT_LOOK_S
                    time.sleep(PAUSE_IN_A_LOOK_S if is_short else PAUSE_S)

    def _warn_of_unused_gpus(self, job: Job) -> None:
        """At once, since a long cell would train on CPUs for hours. On Slurm, such a job fails instead."""
        if job.local and any(self.plan.entries[cell].settings.device == "auto" for cell in job.cells):
            for survey in job.surveys():
                if survey.unused:
                    self._warn_once(f"device=auto falls back to the CPU. {survey.problem}")

    def _unfinished(self, cells: list[str]) -> list[str]:
        return [cell for cell in cells if self.store.cell(cell).record() is None]

    def _wait_for_files(self, cells: list[str]) -> None:
        deadline = time.monotonic() + FILES_WAIT_S
        while (cells := self._unfinished(cells)) and time.monotonic() < deadline:
            time.sleep(1)
        if cells:
            self.listener.warn(
                f"A job has finished {counted(len(cells), 'cell')} whose files this node cannot see yet. Later, run "
                f"`sweepgrad report {shlex.quote(short(self.store.path))}`."
            )

    def _settle(self, job: Job) -> None:
        """If a job died as a whole, it cost the cell that it was running, and the rest are submitted again."""
        if not (left := self._unfinished(job.cells)) or (state := job.state()).get("cancelled"):
            return
        if state.get("state") in ("judging", "ended") or self.placement.ended_well(job):
            return self._wait_for_files(left)
        if (output := self.placement.crash(job)) is None:
            return
        running = (job.heartbeat() or {}).get("cell")
        if running in left:
            lost, exception = [running], "The job died while it ran this cell."
        else:  # A job that finished no cell would only die the same way again.
            lost, exception = left if len(left) == len(job.cells) else [], "The job died before it ran this cell."
        failure = Failure(running, None, exception, "\n".join(filter(None, [output, tail(job.log, LOG_LINES)])))
        record = failure.as_record(self.store, job.log)
        self._wait_for_files([cell for cell in lost if not self.store.cell(cell).fail_unless_finished(record)])
        self._submit([cell for cell in self._todo(retry=False) if cell in left and cell not in lost])
