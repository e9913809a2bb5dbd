"""Split a command into its variables, its launcher and the rest. sweepgrad/command reads what the launcher would do."""

import os
import re

from sweepgrad.errors import BadInput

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
