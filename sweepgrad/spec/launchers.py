"""The keys under `hydra.launcher`, which say where a sweep's jobs run."""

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
    for option in set(given) & set(SET_BY_SWEEPGRAD):
        raise values.refuse(f"{name}.{option}", given[option], "sweepgrad sets this option itself. Remove it.")
    kept = {option: entry for option, entry in given.items() if entry is not None and entry is not False}
    return {option: entry is True or _line(f"{name}.{option}", entry) for option, entry in kept.items()}


def _sbatch_text(help: str = "As for sbatch.") -> Any:
    return key(None, optional(_line), help, text="one")


@dataclass(frozen=True)
class LocalKeys:
    cpus_per_task: int = key(1, integer(1, 1024), "Threads for each rank, as under torchrun.")


@dataclass(frozen=True)
class SlurmKeys:
    """From `partition` on, the names are those of Hydra's own submitit launcher."""

    ranks_per_node: int = key(8, integer(1), "At most.")
    cells_per_job: int = key(24, integer(1), "Cells of one world size share a job, and its ranks.")
    gpu_type: str | None = _sbatch_text("As in `--gpus-per-node=a100:4`. Unset, any.")
    partition: str | None = _sbatch_text()
    account: str | None = _sbatch_text()
    qos: str | None = _sbatch_text()
    constraint: str | None = _sbatch_text()
    exclude: str | None = _sbatch_text()
    comment: str | None = _sbatch_text()
    timeout_min: int = key(60, integer(1), "For each job.")
    signal_delay_s: int = key(120, integer(1, 65535), "Notice before the time limit; a third of the limit at most.")
    max_num_timeout: int = key(20, integer(0), "Requeues at the time limit, for each job.")
    mem_gb: float | None = key(None, optional(positive()), "For each node.")
    cpus_per_task: int = key(1, integer(1), "Also each rank's threads.")
    setup: list[str] = key([], _commands, 'Shell lines to run first, such as `["module load cuda"]`.')
    additional_parameters: dict[str, Any] = key(
        {},
        _parameters,
        "`additional_parameters.NAME=VALUE` sets any other sbatch option. One that asks for GPUs replaces "
        "sweepgrad's request in every job.",
    )
    array_parallelism: int = key(256, integer(1), "Jobs of one array that may run at once.")


Launcher = LocalKeys | SlurmKeys
LAUNCHERS: dict[str, type[Launcher]] = {"local": LocalKeys, "slurm": SlurmKeys}
choose_launcher = values.choice(*LAUNCHERS, also={f"submitit_{name}": name for name in LAUNCHERS})


def read_launcher(name: str, given: dict[str, Any]) -> Launcher:
    if name == "local" and (unknown := [typed for typed in given if typed not in keys_of(LocalKeys)]):
        raise BadInput(f"hydra.launcher.{unknown[0]} is not a key of the local launcher. Add hydra/launcher=slurm.")
    return read_keys(LAUNCHERS[name], given, "hydra.launcher.")


def launcher_overrides(launcher: Launcher) -> list[str]:
    """What one would type to choose this launcher, with these values."""
    choice = ["hydra/launcher=slurm"] if isinstance(launcher, SlurmKeys) else []
    return choice + overrides(launcher, "hydra.launcher.")
