"""Split a command into its variables, its launcher and the rest. sweepgrad/command reads what the launcher would do."""

import os
import re
import shlex
import shutil
import sys
from pathlib import Path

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
LAUNCHERS = ("torchrun", "torch.distributed.launch", "accelerate", "accelerate-launch", "deepspeed")
REFUSED = ("horovodrun", "colossalai")
ENVIRONMENTS = ("uv", "poetry", "pdm", "pixi", "pipenv", "conda", "mamba", "micromamba")
SHELLS = ("sh", "bash", "zsh", "dash", "ksh", "fish", "source", ".", "export", "make")
FOR_A_SHELL = (*SHELLS, *ENVIRONMENTS, "srun", "sbatch", "salloc", "mpirun", "mpiexec")
SHELL_SUFFIXES = (".sh", ".bash", ".zsh", ".slurm", ".sbatch")
SHELL_SYNTAX = re.compile(r"(?<!\S)\d?[|&;<>]+|;(?!\S)|&&|\.py[|>]|\|tee\b|\n\s*\S")
EXPANDED = re.compile(r"\$\(|\$\{?[A-Z_]|`")  # Hydra's ${key} is not the shell's.
QUOTED = re.compile(r"""'[^']*'|"(\\.|[^"\\])*"|\\.""", re.DOTALL)
UNSET = "SWEEPGRAD_UNSET"  # in a command: the variables that its shell script had removed
LONGEST_SHEBANG = 200  # bytes that are read of a file that may be a binary with no line end
# By the variable that stands for its family in a command: those that srun or mpirun sets, and torchrun's for each.
OF_A_RANK = {
    "SLURM_PROCID": {
        "SLURM_PROCID": "RANK",
        "SLURM_LOCALID": "LOCAL_RANK",
        "SLURM_NODEID": "GROUP_RANK",
        "SLURM_NTASKS": "WORLD_SIZE",
        "SLURM_NPROCS": "WORLD_SIZE",
        "SLURM_NTASKS_PER_NODE": "LOCAL_WORLD_SIZE",
        "SLURM_GPUS_ON_NODE": "LOCAL_WORLD_SIZE",
        "SLURM_NNODES": "GROUP_WORLD_SIZE",
        "SLURM_JOB_NUM_NODES": "GROUP_WORLD_SIZE",
        "SLURM_NODELIST": "MASTER_ADDR",
        "SLURM_JOB_NODELIST": "MASTER_ADDR",
    },
    "OMPI_COMM_WORLD_RANK": {
        "OMPI_COMM_WORLD_RANK": "RANK",
        "OMPI_COMM_WORLD_LOCAL_RANK": "LOCAL_RANK",
        "OMPI_COMM_WORLD_SIZE": "WORLD_SIZE",
        "OMPI_COMM_WORLD_LOCAL_SIZE": "LOCAL_WORLD_SIZE",
    },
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


def needs_a_shell(text: str, workdir: str | None) -> bool:
    """It has a shell's syntax, or starts a program that is neither Python nor a launcher of it."""
    outside_single_quotes = QUOTED.sub(lambda quoted: quoted[0] if quoted[0][0] == '"' else "_", text)
    if SHELL_SYNTAX.search(QUOTED.sub("_", text)) or EXPANDED.search(outside_single_quotes):
        return True
    first = _first_word(text)
    name, path = os.path.basename(first), Path(workdir or ".", os.path.expanduser(first))
    if not first or PYTHON.fullmatch(first) or name in (*LAUNCHERS, *REFUSED) or first.endswith(".py"):
        return False
    if name in FOR_A_SHELL or _is_a_shell_script(path):
        return True
    installed = os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", "")])
    return not os.path.isfile(path) and "/" not in first and shutil.which(first, path=installed) is not None


def for_a_shell(text: str, workdir: str | None) -> str:
    """`run.sh` alone is taken for `bash run.sh`."""
    first = _first_word(text)
    path = Path(workdir or ".", first)
    if _is_a_shell_script(path) and not ("/" in first and os.access(path, os.X_OK)):
        return re.sub(rf"(?<!\S)(?={re.escape(shlex.quote(first))})", "bash ", text, count=1)
    return text


def _first_word(text: str) -> str:
    try:
        return next(iter(split_variables(shlex.split(text.replace("\\\n", "")))[1]), "")
    except ValueError:
        return ""


def _is_a_shell_script(path: Path) -> bool:
    return path.suffix.lower() in SHELL_SUFFIXES or bool(re.search(rb"\b(ba|z|da|k|fi)?sh\b", shebang(path)))


def shebang(path: Path) -> bytes:
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return b""
    with open(path, "rb") as file:
        line = file.readline(LONGEST_SHEBANG)
    return line if line.startswith(b"#!") else b""
