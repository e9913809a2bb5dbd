"""Run a sweep on Slurm: submit its jobs as the site takes them, and follow them without wearing out the controller."""

import contextlib
import io
import itertools
import os
import re
import shlex
import shutil
import socket
import time
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path

import psutil
import submitit
from submitit.core.utils import FailedJobError, FailedSubmissionError

from sweepgrad.driver.placement import NewJob
from sweepgrad.driver.sbatch import Shape, own_gpu_request
from sweepgrad.errors import BadInput
from sweepgrad.folder.files import tail
from sweepgrad.folder.plan import Plan
from sweepgrad.jobs import failures, slurm, watch
from sweepgrad.jobs.failures import LOG_LINES
from sweepgrad.jobs.job import Job
from sweepgrad.jobs.supervisor import supervise
from sweepgrad.spec import environment
from sweepgrad.spec.environment import called_as
from sweepgrad.spec.launchers import SlurmKeys
from sweepgrad.spec.request import Request
from sweepgrad.spec.values import counted

MOST_PER_ARRAY = 1000  # Slurm's default MaxArraySize is 1001.
AFTER_A_FULL_QUEUE = 4  # jobs in one array, since places then come free a few at a time
WAIT_GROWTH = 1.5  # from one wait to the next
FIRST_WAIT_S, LONGEST_WAIT_S = 3.0, 60.0  # between two calls of squeue
QUEUE_IS_FULL = re.compile(r"(Max|Grp)Submit|temporarily un", re.IGNORECASE)
ARRAY_TOO_LONG = "Invalid job array specification"
REFUSALS = (slurm.SlurmError, FailedJobError, FailedSubmissionError)


class Slurm:
    """A Placement."""

    poll_seconds = 1.0

    def __init__(self, keys: SlurmKeys) -> None:
        self.keys = keys
        self._shapes: dict[tuple[int, bool], Shape] = {}  # that Slurm has accepted
        self._held: list[tuple[Plan, Job]] = []  # not yet submitted
        self._most, self._was_full = MOST_PER_ARRAY, False
        self._states: dict[str, str] = {}  # as squeue last gave them
        self._gone: set[str] = set()  # from the queue
        self._last_words: dict[str, slurm.Queued | None] = {}
        self._wait, self._asked = FIRST_WAIT_S, time.monotonic()

    def check(self, request: Request, warn: Callable[[str], None]) -> None:
        if any(character in str(request.folder) for character in "%\\\n"):
            raise BadInput(
                f"hydra.sweep.dir={request.folder}: Slurm gives % and \\ in a path a meaning. Leave them out."
            )
        if gpus := own_gpu_request(self.keys):
            warn(
                f"every job asks for {gpus}, in place of a GPU for each rank, and ranks share them if they are too "
                "few. To choose a kind of GPU, use hydra.launcher.gpu_type instead."
            )
        for warning in self.keys.unused():
            warn(warning)
        missing = [command for command in ("sbatch", "srun", "squeue") if shutil.which(command) is None]
        if missing and not request.options.dry_run:
            raise BadInput(
                f"hydra/launcher=slurm needs {missing[0]} on the PATH. Use a login node, or hydra/launcher=local."
            )

    def group(self, plan: Plan, cells: list[str], new_job: NewJob) -> list[Job]:
        jobs, size = [], self.keys.cells_per_job
        for _, alike in itertools.groupby(cells, lambda cell: _needs(plan, cell)):
            ids = list(alike)
            jobs += [new_job(ids[start : start + size], 1) for start in range(0, len(ids), size)]
        return jobs

    def describe(self, plan: Plan, jobs: list[Job]) -> str:
        parts = []
        for needs, alike in itertools.groupby(jobs, lambda job: _needs(plan, job.cells[0])):
            array, (shape, *smaller) = list(alike), Shape.choices(self.keys, *needs)
            cells = sum(len(job.cells) for job in array)
            parts += [
                f"World size {shape.ranks}: {counted(cells, 'cell')} in {counted(len(array), 'job')}",
                shape.script(self._name(plan, shape), array[0].store.submitit, min(len(array), MOST_PER_ARRAY)),
                f"# That starts the ranks with:\n# {shlex.join(slurm.srun_command(shape.step(), 'ROUND'))}",
                "# If Slurm refuses the default CPUs or memory, the job asks for less.\n" if smaller else "",
            ]
        return "\n".join(parts)

    def _name(self, plan: Plan, shape: Shape) -> str:
        """Unique, since squeue finds the jobs by it."""
        return f"{self.keys.name}-w{shape.ranks}-{plan.nonce}-{uuid.uuid4().hex[:4]}"

    def submit(self, plan: Plan, jobs: list[Job]) -> None:
        driver = {"host": socket.gethostname(), "pid": os.getpid(), "started": psutil.Process().create_time()}
        try:
            for job in {_needs(plan, job.cells[0]): job for job in jobs}.values():
                self._shape(plan, job)
            for job in jobs:
                job.held_by = driver
            self._held += [(plan, job) for job in jobs]
            self._release()
            for _, job in self._held:
                job.save()
        except BadInput as error:
            raise BadInput(f"{error} {self._withdraw(jobs)}") from None
        except BaseException:
            self._withdraw(jobs)
            raise

    def _shape(self, plan: Plan, job: Job) -> Shape | None:
        """None while the queue is full. The test also catches a request that Slurm would accept and never start."""
        if (needs := _needs(plan, job.cells[0])) in self._shapes:
            return self._shapes[needs]
        for shape in Shape.choices(self.keys, *needs):
            try:
                self._test(plan, shape, [job])
                return self._shapes.setdefault(needs, shape)
            except slurm.SlurmError as error:
                if self._has_to_wait(error):
                    return None
                refusal = _refusal(shape, error)
                if slurm.UNREACHABLE.search(str(error)):
                    break
        raise refusal

    def _test(self, plan: Plan, shape: Shape, array: list[Job]) -> None:
        script = shape.script(self._name(plan, shape), array[0].store.submitit, len(array))
        with environment.changed(dict.fromkeys(shape.not_inherited())):
            slurm.run("sbatch", "--test-only", stdin=script)

    def _has_to_wait(self, error: Exception) -> bool:
        """With no job of the user's in the queue, no place would ever come free."""
        with contextlib.suppress(slurm.SlurmError):
            return bool(QUEUE_IS_FULL.search(str(error))) and slurm.has_jobs(self.keys.clusters)
        return False

    def _release(self) -> None:
        """Submits held jobs, those of one shape as one array, until the site takes no more."""
        self._held = [(plan, job) for plan, job in self._held if job.held_by and not job.state().get("cancelled")]
        most = min(self._most, AFTER_A_FULL_QUEUE) if self._was_full else self._most
        while self._held and (shape := self._shape(*self._held[0])):
            plan, first = self._held[0]
            alike = (job for p, job in self._held if p is plan and _needs(p, job.cells[0]) == _needs(p, first.cells[0]))
            array = list(itertools.islice(alike, most))
            try:
                if len(array) > 1 or self._was_full:  # A refusal that goes through submitit leaves files behind.
                    self._test(plan, shape, array)
                self._submit_array(plan, shape, array)
            except REFUSALS as error:
                if ARRAY_TOO_LONG in str(error) and len(array) > 1:
                    most = self._most = len(array) // 2
                elif QUEUE_IS_FULL.search(str(error)) and len(array) > 1:
                    most = len(array) // 2
                elif self._has_to_wait(error):
                    self._was_full = True
                    return
                else:
                    raise _refusal(shape, error) from None
            self._held = [(plan, job) for plan, job in self._held if job.held_by]

    def _submit_array(self, plan: Plan, shape: Shape, array: list[Job]) -> None:
        name, driver = self._name(plan, shape), array[0].held_by
        terms = {"name": name, "max_num_timeout": self.keys.max_num_timeout, "clusters": self.keys.clusters}
        for index, job in enumerate(array):  # Written first, so that `cancel` finds a job whose driver dies just now.
            job.slurm, job.threads, job.held_by = terms | shape.step() | {"index": index}, shape.cpus, None
            job.save()
        executor = submitit.SlurmExecutor(array[0].store.submitit, python=shape.python())
        executor.update_parameters(**shape.parameters(name))
        try:
            # submitit would print a refusal that it also raises.
            with environment.changed(dict.fromkeys(shape.not_inherited())), contextlib.redirect_stderr(io.StringIO()):
                submitted = executor.map_array(supervise, [job.folder for job in array], [job.name for job in array])
        except REFUSALS as error:
            if slurm.UNREACHABLE.search(str(error)):  # Unanswered, it may still have arrived.
                raise
            for job in array:
                job.slurm, job.held_by = None, driver
                job.save()
            raise
        for job, handle in zip(array, submitted, strict=True):
            job.slurm = {**(job.slurm or {}), "id": handle.job_id, "log": str(handle.paths.stdout)}
            job.save()
        self._wait, self._asked = FIRST_WAIT_S, time.monotonic()

    def _withdraw(self, jobs: list[Job]) -> str:
        self._held = []
        try:
            slurm.cancel([job for job in jobs if job.path.exists()])
        except slurm.SlurmError as error:
            folder = shlex.quote(jobs[0].folder)
            return f"Jobs that were already queued could not be cancelled ({error}). Run: sweepgrad cancel {folder}"
        return "None of these jobs is left in the queue."

    def active(self, jobs: Sequence[Job]) -> dict[str, str]:
        """A job's own files say when it starts and ends. Only for one that waits or dies does it take squeue."""
        own = {job.name: job.state() for job in jobs}
        jobs = [job for job in jobs if own[job.name].get("state") != "ended"]
        if self._held and len(jobs) < len(own):  # A place is about to come free.
            self._wait = FIRST_WAIT_S
        if jobs and time.monotonic() - self._asked > self._wait:
            self._ask([job for job in jobs if not job.held_by])

        def state(job: Job) -> str:
            if job.held_by:
                return watch.HELD
            return "running" if own[job.name].get("state") == "running" else self._states.get(job.name, "submitted")

        dropped = {job.name for job in jobs if job.held_by and own[job.name].get("cancelled")}
        return {job.name: state(job) for job in jobs if job.name not in self._gone and job.name not in dropped}

    def _ask(self, jobs: list[Job]) -> None:
        with contextlib.suppress(slurm.SlurmError):  # A busy controller is no reason to give up.
            self._states = watch.active(jobs)
            self._gone.update(job.name for job in jobs if job.name not in self._states)
        self._wait, self._asked = min(WAIT_GROWTH * self._wait, LONGEST_WAIT_S), time.monotonic()
        try:
            self._release()
        except BadInput as error:
            if not slurm.UNREACHABLE.search(str(error)):
                raise BadInput(f"{error} The jobs that were queued before go on.") from None

    def _last_word(self, job: Job) -> str | None:
        if job.name not in self._last_words:
            with contextlib.suppress(slurm.SlurmError):
                self._last_words[job.name] = slurm.queued([job], states="all").get(job.name)
        return getattr(self._last_words.get(job.name), "state", None)

    def _log(self, job: Job) -> str:
        return tail(Path((job.slurm or {}).get("log", job.log)), LOG_LINES)

    def ended_well(self, job: Job) -> bool:
        """A setup line that says `exit 0` completes too, but then the log is there without submitit's first line."""
        log = self._log(job)
        stopped = job.state().get("state") == "interrupted" or (log and "submitit INFO" not in log)
        return self._last_word(job) == "COMPLETED" and not stopped

    def crash(self, job: Job) -> str | None:
        state, log = self._last_word(job), self._log(job)
        interrupted = job.state().get("state") == "interrupted"
        if state == "CANCELLED" or (state in (None, "COMPLETED") and (interrupted or not log)):
            return None
        advice = f"\n{failures.MORE_MEMORY}" if state == "OUT_OF_MEMORY" or failures.OUT_OF_MEMORY.search(log) else ""
        log = log or "It left no log. The sweep's folder must be on a file system that the compute nodes share."
        return f"Slurm's last word on it: {state or 'none'}{advice}\n{log}"

    def close(self) -> None:
        """Each job has a process of its own, so none waits."""

    def leave(self, jobs: Sequence[Job]) -> str:
        if not jobs:
            return "Nothing is left to run."
        folder, held = shlex.quote(jobs[0].folder), sum(bool(job.held_by) for job in jobs)
        ids = " ".join(dict.fromkeys(job.slurm_id.partition("_")[0] for job in jobs if job.slurm_id))
        lines = [
            "The Slurm jobs go on without this command.",
            f"  job ids: {ids or 'none yet'}",
            f"  watch:   {called_as()} status {folder}",
            f"  output:  {called_as()} logs {folder}",
            f"  cancel:  {called_as()} cancel {folder}",
        ]
        rest = f"{counted(held, 'job')} had no place in the queue yet. Run the same command with this folder for those."
        return "\n".join([*lines, rest] if held else lines)


def _refusal(shape: Shape, error: Exception) -> BadInput:
    options, why = shape.options(""), " ".join(str(error).split())
    keys = ("partition", "nodes", "ntasks_per_node", "gpus_per_node", "cpus_per_task", "mem")
    shown = " ".join(f"{key}={options[key]}" for key in keys if key in options)
    fix = "Change that under hydra.launcher (partition, ranks_per_node, mem_gb, ...); dry_run=true prints the script."
    if QUEUE_IS_FULL.search(why):
        fix = "The site takes no job from you now. Try later, or with another hydra.launcher.account or qos."
    return BadInput(f"Slurm refused the job for world_size={shape.ranks} ({shown}): {why}\n{fix}")


def _needs(plan: Plan, cell: str) -> tuple[int, bool]:
    """Ranks, and whether each gets a GPU. The login node's own hardware decides nothing."""
    settings = plan.entries[cell].settings
    return settings.world_size, settings.device != "cpu"
