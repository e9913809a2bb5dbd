"""Take a launch command apart: what the launcher would do, and the script's own part. No launcher is imported."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field

from sweepgrad.errors import BadInput
from sweepgrad.spec import environment, values

VARIABLE = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
PYTHON = re.compile(r"(.*/)?python[\d.]*")
MODULES = {
    "torch.distributed.run": "torchrun",
    "torch.distributed.launch": "torch.distributed.launch",
    "accelerate.commands.launch": "accelerate-launch",
    "accelerate.commands.accelerate_cli": "accelerate",
    "deepspeed.launcher.runner": "deepspeed",
}
LAUNCHERS = ("torchrun", "torch.distributed.launch", "accelerate", "accelerate-launch")
_ON_SLURM = "Give the command that it runs, with --world-size N. To run on Slurm, add --set hydra/launcher=slurm."
_BY_TORCHRUN = "If the script also runs under torchrun, give it with --world-size N."
REFUSED = {
    **dict.fromkeys(("srun", "sbatch", "salloc"), _ON_SLURM),
    **dict.fromkeys(("mpirun", "mpiexec", "horovodrun", "colossalai", "fabric"), _BY_TORCHRUN),
    "deepspeed": f"DeepSpeed's engine cannot be audited. {_BY_TORCHRUN}",
    **dict.fromkeys(("uv", "poetry", "pdm", "pixi", "conda"), "Put that part in front of sweepgrad instead."),
}
# Ranks meet where sweepgrad says, and a script's W&B runs would mix with the sweep's.
SET_BY_SWEEPGRAD = ("MASTER_ADDR", "MASTER_PORT", "RANK", "LOCAL_RANK", "NODE_RANK", "WORLD_SIZE", "WANDB_MODE")
TORCHRUN_SWITCHES = "standalone m module no_python run_path use_env virtual_local_rank"
TORCHRUN_OPTIONS = (
    "nproc_per_node nnodes node_rank master_addr master_port local_addr rdzv_backend rdzv_endpoint rdzv_id "
    "rdzv_conf max_restarts monitor_interval start_method event_log_handler role log_dir r redirects t tee "
    "local_ranks_filter duplicate_stdout_filters duplicate_stderr_filters logs_specs numa_binding signals_to_handle "
    "shutdown_timeout"
)
SOME_RANKS = 2  # where a command leaves their number to the machine


@dataclass
class Launch:
    words: list[str]  # the script, or -m and a module, and its arguments
    variables: dict[str, str]
    count_gpus: Callable[[], int]
    ranks: int | None = None  # None for plain python
    ranks_from: str = ""
    nodes: int = 1
    notes: list[str] = field(default_factory=list)

    def one_for_each_gpu(self) -> tuple[int, str]:
        """The ranks on a node, where the command asks for one on each GPU, and where that number came from."""
        if (visible := (environment.current() | self.variables).get("CUDA_VISIBLE_DEVICES", "")) not in ("", "-1"):
            return len(visible.strip(",").split(",")), "one for each GPU in CUDA_VISIBLE_DEVICES"
        if (gpus := self.count_gpus()) >= SOME_RANKS:
            return gpus, "one for each GPU"
        return SOME_RANKS, f"one for each GPU, and {SOME_RANKS} are assumed. Set world_size for another number"


def split_variables(words: list[str]) -> tuple[dict[str, str], list[str]]:
    """The VAR=value words in front of a command, and the command."""
    variables = {}
    while words and not os.path.isfile(words[0]):
        if found := VARIABLE.fullmatch(words[0]):
            variables[found[1]] = found[2]
        elif words[0] not in ("env", "nohup", "time", "exec"):
            break
        words = words[1:]
    return variables, words


def without_python(words: list[str]) -> list[str]:
    if not (words and PYTHON.fullmatch(words[0])):
        return words
    words = words[1:]
    while words and words[0].startswith("-") and words[0] != "-m":
        if flags := re.fullmatch(r"-[uBq]*m(.*)", words[0]):
            return ["-m", *filter(None, [flags[1]]), *words[1:]]
        if not re.fullmatch(r"-[uBq]+|-W.*", words[0]):
            raise BadInput(f"python {words[0][:2]} cannot be passed on. Leave it out, and name a file or -m MODULE.")
        words = words[2:] if words[0] == "-W" else words[1:]
    return words


def program(words: list[str]) -> tuple[str | None, list[str]]:
    """The launcher that the command starts with, if any, and the words after it."""
    words = without_python(split_variables(words)[1])
    if words[:1] == ["-m"] and words[1:2] and words[1] in MODULES:
        return MODULES[words[1]], words[2:]
    name = os.path.basename(words[0]) if words else ""
    return (name, words[1:]) if name in LAUNCHERS or name in REFUSED else (None, words)


def options(
    launcher: str, words: list[str], switches: str, valued: str, prefixes: tuple[str, ...] = ()
) -> tuple[dict[str, str], list[str]]:
    """A launcher's own options, which end at the script. As in argparse, a name may be cut short."""
    found, known = {}, f"{switches} {valued}".split()
    while words and words[0].startswith("-"):
        (typed, equals, value), words = words[0].partition("="), words[1:]
        if typed == "--":
            break
        name = values.word(typed.lstrip("-"))
        if name not in known and not name.startswith(prefixes):
            if len(longer := [other for other in known if other.startswith(name)]) != 1:
                hint = values.suggestion(name, known) or " Put sweepgrad's options before it, and the script's last."
                raise BadInput(f"{typed} is not an option of {launcher} that sweepgrad knows.{hint}")
            name = longer[0]
        if name not in switches.split() and not equals:
            value, words = "".join(words[:1]), words[1:]
        found[name] = "true" if name in switches.split() else value
    if "no_python" in found:
        raise BadInput(f"{launcher} --no-python starts a program that cannot be watched. Name the Python script.")
    if not words:
        raise BadInput(f"{launcher} was given no script. Put it after the launcher's options, as in train.py.")
    return found, ["-m", *words] if found.keys() & {"m", "module"} else words


def torchrun(launcher: str, launch: Launch) -> None:
    """Takes the launcher's options out of `launch.words`, and fills in what they say."""
    given, launch.words = options(launcher, launch.words, TORCHRUN_SWITCHES, TORCHRUN_OPTIONS)
    for name in ("nproc_per_node", "nnodes"):  # torchrun takes its defaults from these variables.
        if default := launch.variables.get(f"PET_{name.upper()}", os.environ.get(f"PET_{name.upper()}")):
            given.setdefault(name, default)
    if launcher == "torch.distributed.launch" and "use_env" not in given:
        launch.words.insert(2 if launch.words[0] == "-m" else 1, "--local-rank={local_rank}")
    nodes, each = given.get("nnodes", "1"), given.get("nproc_per_node")
    if "{" in f"{nodes}{each}":  # a placeholder, so the key world_size decides
        return
    launch.nodes = values.integer(1)("--nnodes", nodes.rpartition(":")[2])
    if each is None:
        ranks, launch.ranks_from = 1, f"{launcher}'s default"
    elif each.lower() in ("auto", "gpu", "cpu", "xpu"):
        ranks, launch.ranks_from = launch.one_for_each_gpu()
    else:
        ranks, launch.ranks_from = values.integer(1)("--nproc_per_node", each), f"--nproc_per_node {each}"
    launch.ranks = ranks * launch.nodes
    if launch.nodes > 1:
        launch.ranks_from += f", times --nnodes {launch.nodes}"
