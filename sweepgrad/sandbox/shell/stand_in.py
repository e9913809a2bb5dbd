"""What runs in place of a launcher or a Python: `python -I stand_in.py PROGRAM ARGUMENTS...`."""

import json
import os
import shlex
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[3]))  # -I has left out PYTHONPATH, which is the script's.

from sweepgrad.sandbox.shell import programs, telling, wrappers
from sweepgrad.spec import launch

SITE = Path(__file__).with_name("startup")
GPU = "NVIDIA A100-SXM4-80GB"


def main(path: str, arguments: list[str]) -> None:
    name, words = os.path.basename(path), [path, *arguments]
    module = arguments[arguments.index("-m") + 1] if "-m" in arguments[:-1][:3] else None
    if name in wrappers.WRAPPERS:
        _become(wrappers.WRAPPERS[name](arguments))
    elif name in launch.ENVIRONMENTS and "run" in arguments:
        _become(wrappers.run_in_an_environment(arguments))
    elif name == "scontrol":
        print(os.environ.get("SLURM_JOB_NODELIST", wrappers.HOST).replace(",", "\n"))
    elif name == "nvidia-smi":
        _list_gpus(arguments)
    elif (name in launch.LAUNCHERS and (name != "accelerate" or "launch" in arguments)) or module in launch.MODULES:
        telling.tell(telling.LAUNCHES, words)
    elif programs.is_python(path) and name not in programs.LEFT_OUT and module != "pip":
        _try(words)
    else:
        telling.tell(telling.LEFT_OUT, [name, *arguments])


def _become(command: list[str]) -> None:
    if command:
        os.execvp(command[0], command)


def _list_gpus(arguments: list[str]) -> None:
    """A line for each, which is how scripts count them."""
    asked, count = " ".join(arguments), telling.gpus()
    if "--query-gpu" in asked and "noheader" not in asked:
        print("name")
    for index in range(count):
        answers = {"=count": str(count), "=index": str(index), "--query-gpu": GPU}
        print(next((answer for part, answer in answers.items() if part in asked), f"GPU {index}: {GPU}"))


def _try(words: list[str]) -> None:
    """It may prepare data or work out a number, and then has to run."""
    is_a_file = words[1:] != [] and not {"-c", "-"} & set(words[1:3])
    if is_a_file or not launch.PYTHON.fullmatch(words[0]):
        telling.tell(telling.STARTS, words)
    os.environ[telling.PYTHON] = json.dumps([words, os.environ.get("PYTHONPATH")])
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(SITE), os.environ.get("PYTHONPATH")]))
    os.execv(telling.AS_IT_IS + words[0].lstrip("/"), words)


if __name__ == "__main__":
    try:
        main(sys.argv[1], sys.argv[2:])
    except (OSError, ValueError) as error:
        sys.exit(f"{shlex.join([os.path.basename(sys.argv[1]), *sys.argv[2:3]])}: {error}")
