"""The keys under `hydra.launcher`, which say where a sweep's jobs run."""

import os
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from sweepgrad.errors import BadInput
from sweepgrad.spec import values
from sweepgrad.spec.keys import key, keys_of, overrides, read_keys
from sweepgrad.spec.values import integer, optional, positive

# sbatch options that follow from the cells, or that `status` and `cancel` rely on.
SET_BY_SWEEPGRAD = ("job_name", "array", "nodes", "ntasks", "ntasks_per_node", "signal", "output", "error", "wrap")


def _line(name: str, value: Any) -> str:
    if "\n" in (text := values.text(name, value)):
        raise values.refuse(name, repr(value), "keep it on one line.")
    return text


def _commands(name: str, value: Any) -> list[str]:
    return [values.text(name, line) for line in (value if isinstance(value, list) else [value] if value else [])]


def _parameters(name: str, value: Any) -> dict[str, Any]:
    given = {values.word(option.lstrip("-")): entry for option, entry in values.mapping(name, value).items()}
    if option := next((option for option in given if option in SET_BY_SWEEPGRAD), None):
        fix = "Use hydra.launcher.name." if option == "job_name" else "Remove it."
        raise values.refuse(f"{name}.{option}", given[option], f"sweepgrad sets this option itself. {fix}")
    for option in given.keys() & {"cpus_per_task", "cpus_per_gpu"}:
        given[option] = optional(integer(1))(f"{name}.{option}", given[option])
    kept = {option: entry for option, entry in given.items() if entry is not None and entry is not False}
    return {option: entry is True or _line(f"{name}.{option}", entry) for option, entry in kept.items()}


def _arguments(name: str, value: Any) -> list[str]:
    """A list has one in each item. One piece of text is split as a shell would."""
    try:
        return _commands(name, shlex.split(value) if isinstance(value, str) else value)
    except ValueError as error:
        raise values.refuse(name, value, f"{error}. Quote it as you would in a shell.") from None


def _command(name: str, value: Any) -> str:
    _arguments(name, line := _line(name, value))
    return line


def _job_name(name: str, value: Any) -> str:
    if set(text := _line(name, "sweepgrad" if value is None else value)) & set(",|"):
        raise values.refuse(name, value, "squeue could not find such a job. Leave out commas and |.")
    return text


def _gpu_type(name: str, value: Any) -> str:
    if ":" in (text := _line(name, value)):
        raise values.refuse(name, value, "give only the kind, as in a100. Leave out the count: each rank gets one.")
    return text


def _variables(name: str, value: Any) -> dict[str, str]:
    given = values.mapping(name, value)
    for variable, entry in given.items():
        if not variable.isidentifier() or isinstance(entry, list | dict | None) or "\0" in str(entry):
            raise values.refuse(f"{name}.{variable}", entry, "give a variable's name one piece of text.")
    return {variable: str(entry) for variable, entry in given.items()}


def _cells_at_once(name: str, value: Any) -> int | str:
    try:
        return optional(integer(1), "auto")(name, value) or "auto"
    except BadInput:
        raise values.refuse(name, value, "use auto, or a whole number of at least 1.") from None


def _sbatch_text(help: str = "As for sbatch.") -> Any:
    return key(None, optional(_line), help, text="one")


def _env_set() -> Any:
    return key({}, _variables, "`env_set.NAME=VALUE` sets a variable for the ranks, as does `hydra.job.env_set`.")


@dataclass(frozen=True)
class LocalKeys:
    cpus_per_task: int = key(1, integer(1, 1024), "Threads for each rank, as under torchrun.")
    cells_at_once: int | str = key(
        "auto",
        _cells_at_once,
        "The most cells that run side by side. With `auto`, as many as have cores, GPUs and memory of their own. "
        "1 times each cell alone.",
    )
    env_set: dict[str, str] = _env_set()


@dataclass(frozen=True)
class SlurmKeys:
    """From `name` on, the names are those of Hydra's own submitit launcher."""

    ranks_per_node: int = key(8, integer(1), "At most.")
    cells_per_job: int = key(24, integer(1), "Cells of one world size share a job, and its ranks.")
    gpu_type: str | None = key(None, optional(_gpu_type), "Such as `a100`. Unset, any.", text="one")
    env_set: dict[str, str] = _env_set()
    name: str = key("sweepgrad", _job_name, "The start of each job's name.", text="one")
    partition: str | None = _sbatch_text()
    account: str | None = _sbatch_text()
    qos: str | None = _sbatch_text()
    constraint: str | None = _sbatch_text()
    exclude: str | None = _sbatch_text()
    comment: str | None = _sbatch_text()
    timeout_min: int = key(60, integer(1), "For each job.")
    signal_delay_s: int = key(120, integer(1, 65535), "Notice before the time limit; a third of the limit at most.")
    max_num_timeout: int = key(20, integer(0), "Requeues at the time limit, for each job.")
    mem_gb: float | None = key(None, optional(positive(or_zero=True)), "For each node. 0 takes all of it.")
    mem_per_gpu: str | None = _sbatch_text("In place of `mem_gb`, as in `40G`.")
    mem_per_cpu: str | None = _sbatch_text("In place of `mem_gb`, as in `4G`.")
    cpus_per_task: int | None = key(None, optional(integer(1), "auto"), "Also each rank's threads.")
    cpus_per_gpu: int | None = key(None, optional(integer(1)), "In place of `cpus_per_task`, for a job with GPUs.")
    gpus_per_node: int | None = key(
        None, optional(integer(0)), "At most, like `ranks_per_node`. 0 asks for none, where a site gives whole nodes."
    )
    gres: str | None = _sbatch_text("As for sbatch. One that names `gpu` replaces sweepgrad's request in every job.")
    setup: list[str] = key([], _commands, 'Shell lines to run first, such as `["module load cuda"]`.')
    srun_args: list[str] = key([], _arguments, 'For the srun that starts the ranks, such as `["--cpu-bind=none"]`.')
    python: str | None = key(
        None,
        optional(_command),
        "The ranks' Python, such as `apptainer exec --nv image.sif python`. It needs this sweepgrad installed.",
        text="one",
    )
    additional_parameters: dict[str, Any] = key(
        {},
        _parameters,
        "`additional_parameters.NAME=VALUE` sets any other sbatch option. One that asks for GPUs replaces "
        "sweepgrad's request in every job.",
    )
    array_parallelism: int = key(256, integer(1), "Jobs of one array that may run at once.")
    nodes: int | None = key(None, optional(integer(1)), "Not used: it follows from `world_size`.")
    tasks_per_node: int | None = key(None, optional(integer(1)), "Not used: see `ranks_per_node`.")
    gpus_per_task: int | None = key(None, optional(integer(0)), "Not used: a rank gets one GPU.")
    submitit_folder: str | None = _sbatch_text("Not used: a job's files lie under `jobs/` in the sweep's folder.")
    stderr_to_stdout: bool = key(True, values.flag, "Not used: a rank has one log.")

    def __post_init__(self) -> None:
        memory = [name for name in ("mem_gb", "mem_per_gpu", "mem_per_cpu") if getattr(self, name) is not None]
        if len(memory) > 1:
            shown = " and ".join(f"hydra.launcher.{name}={getattr(self, name)}" for name in memory)
            raise BadInput(f"{shown} are set, and Slurm takes only one. Set the other to null.")

    @property
    def clusters(self) -> str | None:
        """Where the jobs go, if not to the cluster of this login node."""
        given = self.additional_parameters.get("clusters") or self.additional_parameters.get("cluster")
        return given or os.environ.get("SBATCH_CLUSTERS") or os.environ.get("SLURM_CLUSTERS")

    def unused(self) -> Iterator[str]:
        """Warnings for the stock launcher's keys that are taken so that its files work, and have no effect."""
        shape = {"nodes": self.nodes, "tasks_per_node": self.tasks_per_node}
        shape["gpus_per_task"] = None if self.gpus_per_task == 1 else self.gpus_per_task
        if shown := " ".join(f"hydra.launcher.{name}={value}" for name, value in shape.items() if value is not None):
            yield (
                f"{shown} has no effect: each job's nodes, tasks and GPUs follow from its world_size. Set "
                "hydra.launcher.ranks_per_node to what one node holds."
            )
        if self.submitit_folder:
            yield "hydra.launcher.submitit_folder has no effect: a job's files lie under jobs/ in the sweep's folder."


Launcher = LocalKeys | SlurmKeys
LAUNCHERS: dict[str, type[Launcher]] = {"local": LocalKeys, "slurm": SlurmKeys}


def read_launcher(name: str, given: dict[str, Any]) -> Launcher:
    if name == "local" and (unknown := [typed for typed in given if typed not in keys_of(LocalKeys)]):
        raise BadInput(f"hydra.launcher.{unknown[0]} is not a key of the local launcher. Add hydra/launcher=slurm.")
    return read_keys(LAUNCHERS[name], given, "hydra.launcher.")


def launcher_overrides(launcher: Launcher) -> list[str]:
    """What one would type to choose this launcher, with these values."""
    choice = ["hydra/launcher=slurm"] if isinstance(launcher, SlurmKeys) else []
    return choice + overrides(launcher, "hydra.launcher.")
