"""Run a sweep on Slurm. Each job's nodes, tasks and GPUs follow from its world size."""

import contextlib
import itertools
import re
import shlex
import shutil
import sys
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path

import submitit
from submitit.core.utils import FailedJobError, FailedSubmissionError
from submitit.slurm.slurm import _make_sbatch_string

from sweepgrad.driver.placement import NewJob
from sweepgrad.errors import BadInput
from sweepgrad.folder.files import Json, tail
from sweepgrad.folder.plan import Plan
from sweepgrad.jobs import slurm, watch
from sweepgrad.jobs.job import Job
from sweepgrad.jobs.supervisor import supervise
from sweepgrad.spec.launchers import SlurmKeys
from sweepgrad.spec.request import Request
from sweepgrad.spec.values import counted

MOST_PER_ARRAY = 1000  # Slurm's default MaxArraySize is 1001.
COUNTS_GPUS = ("gpus", "gpus_per_node", "gpus_per_task", "gpus_per_socket")
PASSED_ON = ("partition", "account", "qos", "constraint", "exclude", "comment", "cpus_per_task", "array_parallelism")


class Slurm:
    """A Placement."""

    poll_seconds = 3.0

    def __init__(self, keys: SlurmKeys) -> None:
        self.keys = keys

    def check(self, request: Request, warn: Callable[[str], None]) -> None:
        if any(character in str(request.folder) for character in "%\\\n"):
            raise BadInput(
                f"hydra.sweep.dir={request.folder}: Slurm gives % and \\ in a path a meaning. Leave them out."
            )
        if gpus := self._own_gpu_request():
            warn(
                f"every job asks for {gpus}, whatever its world size. For one GPU of a kind for each rank, use "
                "hydra.launcher.gpu_type instead."
            )
        for command in () if request.options.dry_run else ("sbatch", "srun", "squeue"):
            if shutil.which(command) is None:
                raise BadInput(
                    f"hydra/launcher=slurm needs {command} on the PATH. Use a login node, or hydra/launcher=local."
                )

    def group(self, plan: Plan, cells: list[str], new_job: NewJob) -> list[Job]:
        """Jobs of one shape form one array."""
        jobs, size = [], self.keys.cells_per_job
        for (ranks, _), alike in itertools.groupby(cells, lambda cell: _needs(plan, cell)):
            ids = list(alike)
            for number, start in enumerate(range(0, len(ids), size)):
                if number % MOST_PER_ARRAY == 0:
                    name = f"sweepgrad-w{ranks}-{plan.nonce}-{uuid.uuid4().hex[:4]}"
                job = new_job(ids[start : start + size], self.keys.cpus_per_task)
                srun = [f"--ntasks={ranks}", f"--cpus-per-task={job.threads}"]
                job.slurm = {"name": name, "index": number % MOST_PER_ARRAY, "srun": srun}
                job.slurm["max_num_timeout"] = self.keys.max_num_timeout
                jobs.append(job)
        return jobs

    def _shape(self, ranks: int, gpus: bool) -> Json:
        """The fewest nodes that hold the ranks, filled evenly: 6 ranks at 4 a node is 2 x 3."""
        nodes = -(-ranks // self.keys.ranks_per_node)
        per_node = -(-ranks // nodes)
        shape: Json = {"nodes": nodes, "ntasks_per_node": per_node}
        if gpus and not self._own_gpu_request():
            # Not per task: that hides a node's GPUs from each other, and NCCL needs to see them.
            shape["gpus_per_node"] = f"{self.keys.gpu_type}:{per_node}" if self.keys.gpu_type else per_node
        return shape

    def _own_gpu_request(self) -> str | None:
        for name, value in self.keys.additional_parameters.items():
            if name in COUNTS_GPUS or (name == "gres" and re.search(r"(^|[,:/])gpu\b", str(value))):
                return f"{name}={value}"
        return None

    def _sbatch_parameters(self, plan: Plan, job: Job) -> Json:
        assert job.slurm is not None
        keys, (ranks, gpus) = self.keys, _needs(plan, job.cells[0])
        # B: sends the signal to the supervisor alone. A delay as long as the limit would fire at once.
        signal = f"B:USR2@{min(keys.signal_delay_s, keys.timeout_min * 20)}"
        return {
            **{key: getattr(keys, key) for key in PASSED_ON},
            **self._shape(ranks, gpus),
            "job_name": job.slurm["name"],
            "time": keys.timeout_min,
            "mem": keys.mem_gb and f"{round(keys.mem_gb * 1024)}M",
            "setup": keys.setup or None,
            "wckey": None,
            "stderr_to_stdout": True,
            "use_srun": False,  # The supervisor starts the sruns, so it outlives a failed one.
            "additional_parameters": {"ntasks": ranks, "signal": signal, "requeue": True} | keys.additional_parameters,
        }

    def _script(self, plan: Plan, array: list[Job]) -> str:
        folder = array[0].store.submitit
        command = f"{_python()} -u -m submitit.core._submit {shlex.quote(str(folder))}"
        count = len(array) if len(array) > 1 else None
        return _make_sbatch_string(command, folder, map_count=count, **self._sbatch_parameters(plan, array[0]))

    def describe(self, plan: Plan, jobs: list[Job]) -> str:
        parts = []
        for array in _arrays(jobs):
            ranks, cells = _needs(plan, array[0].cells[0])[0], sum(len(job.cells) for job in array)
            parts.append(f"World size {ranks}: {counted(cells, 'cell')} in {counted(len(array), 'job')}")
            parts.append(self._script(plan, array))
        return "\n".join(parts)

    def submit(self, plan: Plan, jobs: list[Job]) -> None:
        try:
            for array in _arrays(jobs):  # This also catches a request that Slurm would accept and never start.
                slurm.run("sbatch", "--test-only", stdin=self._script(plan, array))
            for array in _arrays(jobs):
                for job in array:
                    job.save()
                executor = submitit.SlurmExecutor(array[0].store.submitit, python=_python())
                executor.update_parameters(**self._sbatch_parameters(plan, array[0]))
                submitted = executor.map_array(supervise, [job.folder for job in array], [job.name for job in array])
                for job, handle in zip(array, submitted, strict=True):
                    job.slurm = {**(job.slurm or {}), "id": handle.job_id, "log": str(handle.paths.stdout)}
                    job.save()
        except (slurm.SlurmError, FailedJobError, FailedSubmissionError) as error:
            request = self._sbatch_parameters(plan, array[0])
            shown = " ".join(
                f"{key}={request[key]}"
                for key in ("partition", "nodes", "ntasks_per_node", "gpus_per_node", "mem")
                if request.get(key)
            )
            raise BadInput(
                f"Slurm refused the job for world_size={_needs(plan, array[0].cells[0])[0]} ({shown}): "
                f"{' '.join(str(error).split())}\nChange that under hydra.launcher (partition, ranks_per_node, "
                f"mem_gb, ...); dry_run=true prints the script. {self._withdraw(jobs)}"
            ) from None
        except BaseException:
            self._withdraw(jobs)
            raise

    def _withdraw(self, jobs: list[Job]) -> str:
        try:
            slurm.cancel([job for job in jobs if job.path.exists()])
        except slurm.SlurmError as error:
            folder = shlex.quote(jobs[0].folder)
            return f"Jobs that were already queued could not be cancelled ({error}). Run: sweepgrad cancel {folder}"
        return "None of these jobs is left in the queue."

    def active(self, jobs: Sequence[Job]) -> dict[str, str]:
        return watch.active(jobs)

    def crash(self, job: Job) -> str | None:
        state = None
        with contextlib.suppress(slurm.SlurmError):
            state = getattr(slurm.queued([job], states="all").get(job.name), "state", None)
        log = tail(Path((job.slurm or {}).get("log", job.log)), 6)
        if state == "CANCELLED" or (state is None and (job.state().get("state") == "interrupted" or not log)):
            return None
        return f"Slurm's last word on it: {state or 'none'}\n{log}"

    def leave(self, jobs: Sequence[Job]) -> str:
        if not jobs:
            return "Nothing is left to run."
        folder = shlex.quote(jobs[0].folder)
        return (
            f"The Slurm jobs go on without this command.\n  watch:  python -m sweepgrad status {folder}\n"
            f"  cancel: python -m sweepgrad cancel {folder}"
        )


def _python() -> str:
    """`exec` puts it in the batch shell's place, so that signals reach it. -P keeps the user's files off its path."""
    return f"exec {shlex.quote(sys.executable)} -P"


def _needs(plan: Plan, cell: str) -> tuple[int, bool]:
    """Ranks, and whether each gets a GPU. The login node's own hardware decides nothing."""
    settings = plan.entries[cell].settings
    return settings.world_size, settings.device != "cpu"


def _arrays(jobs: list[Job]) -> list[list[Job]]:
    return [list(array) for _, array in itertools.groupby(jobs, lambda job: (job.slurm or {})["name"])]
