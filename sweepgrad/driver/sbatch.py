"""What a job asks Slurm for. Its nodes, tasks and GPUs follow from its world size."""

import os
import re
import shlex
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from submitit.slurm.slurm import _make_sbatch_string

from sweepgrad.folder.files import Json
from sweepgrad.spec import environment
from sweepgrad.spec.launchers import SlurmKeys

COUNTS_GPUS = ("gpus", "gpus_per_node", "gpus_per_task", "gpus_per_socket")
MEMORY = ("mem", "mem_per_cpu", "mem_per_gpu")
PASSED_ON = ("partition", "account", "qos", "constraint", "exclude", "comment", "gres", "mem_per_cpu")
# CPUs and GB for each rank, where no key sets them: the first that the cluster accepts. Some refuse any --mem.
WITH_A_GPU = ((4, 32), (4, 16), (2, 8), (4, None), (2, None), (1, None))
WITHOUT = ((1, 4), (1, None))

# Inside an allocation these describe that job, and would bind the new one to its CPUs, memory and array.
OF_ANOTHER_JOB = re.compile(r"(SLURM|SRUN|PMI[X2]?)_(?!(CONF|CONF_SERVER|JWT|CLUSTERS)$)")
# A variable outranks an #SBATCH line. It is named after its option, but for these.
VARIABLES = {"time": ("TIMELIMIT",)} | dict.fromkeys(MEMORY, ("MEM_PER_NODE", "MEM_PER_CPU", "MEM_PER_GPU"))
NEVER_INHERITED = ("ARRAY_INX", "OUTPUT", "ERROR", "OPEN_MODE", "WAIT", "NO_REQUEUE", *map(str.upper, COUNTS_GPUS))


def own_gpu_request(keys: SlurmKeys) -> str | None:
    for name, value in ({"gres": keys.gres} | keys.additional_parameters).items():
        if name in COUNTS_GPUS or (name == "gres" and _names_a_gpu(value)):
            return f"{name}={value}"
    return None


def _names_a_gpu(gres: object) -> bool:
    return bool(re.search(r"(^|[,:/])gpu\b", str(gres)))


@dataclass(frozen=True)
class Shape:
    keys: SlurmKeys
    ranks: int
    gpus: bool
    cpus: int  # for each rank
    gigabytes: int | None  # for each rank, if no key sets the memory

    @classmethod
    def choices(cls, keys: SlurmKeys, ranks: int, wants_gpus: bool) -> list["Shape"]:
        """From the most generous down."""
        gpus = wants_gpus and keys.gpus_per_node != 0
        more = keys.additional_parameters
        cpus = (gpus and keys.cpus_per_gpu) or keys.cpus_per_task or more.get("cpus_per_task")
        cpus = cpus or (gpus and more.get("cpus_per_gpu"))
        inherited = (f"SBATCH_{name}" in os.environ for name in VARIABLES["mem"])
        own = (keys.mem_gb is not None, keys.mem_per_cpu, gpus and keys.mem_per_gpu, more.keys() & MEMORY)
        memory = any([*own, *inherited])
        sizes = ((int(cpus or n), None if memory else gb) for n, gb in (WITH_A_GPU if wants_gpus else WITHOUT))
        return [cls(keys, ranks, gpus, *size) for size in dict.fromkeys(sizes)]

    @property
    def _cpus_by_gpu(self) -> bool:
        """Slurm then refuses --cpus-per-task."""
        return self.gpus and bool(self.keys.cpus_per_gpu or "cpus_per_gpu" in self.keys.additional_parameters)

    def options(self, name: str) -> Json:
        """sbatch's, with _ for -. The fewest nodes hold the ranks, filled evenly: 6 ranks at 4 a node is 2 x 3."""
        keys = self.keys
        nodes = -(-self.ranks // min(keys.ranks_per_node, keys.gpus_per_node or keys.ranks_per_node))
        per_node = -(-self.ranks // nodes)
        gigabytes = self.gigabytes * per_node if self.gigabytes else keys.mem_gb
        options = {key: getattr(keys, key) for key in PASSED_ON} | {
            "job_name": name,
            "nodes": nodes,
            "ntasks": self.ranks,
            "ntasks_per_node": per_node,
            "cpus_per_task": None if self._cpus_by_gpu else self.cpus,
            "mem": None if gigabytes is None else f"{round(gigabytes * 1024)}M",
            "time": keys.timeout_min,
            # B: sends the signal to the supervisor alone. A delay as long as the limit would fire at once, so it is
            # at most a third of that.
            "signal": f"B:USR2@{min(keys.signal_delay_s, 60 * keys.timeout_min // 3)}",
            "requeue": True,
        }
        if self.gpus:
            options |= {"cpus_per_gpu": keys.cpus_per_gpu, "mem_per_gpu": keys.mem_per_gpu}
        if self.gpus and not own_gpu_request(keys):
            # Not per task: that hides a node's GPUs from each other, and NCCL needs to see them.
            options["gpus_per_node"] = f"{keys.gpu_type}:{per_node}" if keys.gpu_type else per_node
        return {key: value for key, value in options.items() if value is not None} | keys.additional_parameters

    def parameters(self, name: str) -> Json:
        """submitit's."""
        options = self.options(name)
        return {
            **{key: options.pop(key) for key in ("job_name", "nodes", "ntasks_per_node")},
            "array_parallelism": self.keys.array_parallelism,
            "setup": self.keys.setup or None,
            "wckey": None,
            "stderr_to_stdout": True,
            "use_srun": False,  # The supervisor starts the sruns, so it outlives a failed one.
            "additional_parameters": options,
        }

    def python(self) -> str:
        """The supervisor's. `exec` lets signals reach it, and -P keeps the user's files off its path.

        It calls srun, so it stays outside a container if the node has the Python that submitted it.
        """
        own = shlex.quote(sys.executable)
        if not self.keys.python:
            return f"exec {own} -P"
        return f'set -- {own}; "$1" -P -c "import sweepgrad" 2>/dev/null || set -- {self.keys.python}\nexec "$@" -P'

    def script(self, name: str, folder: Path, jobs: int = 1) -> str:
        command = f"{self.python()} -u -m submitit.core._submit {shlex.quote(str(folder))}"
        return _make_sbatch_string(command, folder, map_count=jobs if jobs > 1 else None, **self.parameters(name))

    def step(self) -> Json:
        """What the supervisor needs to start the ranks."""
        cpus = [] if self._cpus_by_gpu else [f"--cpus-per-task={self.cpus}"]
        return {"srun": [*cpus, *self.keys.srun_args, f"--ntasks={self.ranks}"], "python": self.keys.python}

    def not_inherited(self) -> Iterator[str]:
        """The variables that sbatch must not see."""
        yield from filter(OF_ANOTHER_JOB.match, environment.current())
        names = [name for option in self.options("") for name in VARIABLES.get(option, [option.upper()])]
        gres = ["GRES"] if _names_a_gpu(os.environ.get("SBATCH_GRES")) else []
        yield from (f"SBATCH_{name}" for name in (*names, *gres, *NEVER_INHERITED))
