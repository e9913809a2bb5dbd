"""What becomes of each program that a shell script starts."""

import os
import re
from pathlib import Path

from sweepgrad.sandbox.shell.wrappers import WRAPPERS
from sweepgrad.spec import launch

# They would install something, or act on other jobs. Their `run` is followed.
LEFT_OUT = (*launch.ENVIRONMENTS, "pip", "pip3", "apt", "apt-get", "sudo", "scancel", "pkill", "killall")
ANSWERED = ("scontrol", "nvidia-smi")
ALWAYS = {*launch.LAUNCHERS, *WRAPPERS, *LEFT_OUT, *ANSWERED} - {"conda", "mamba", "micromamba"}
# These are only stood in for where the machine lacks them. A real conda has to activate its environment.
IF_MISSING = {*ALWAYS, "conda", "mamba", "micromamba", "module", "ml", "activate"}


def is_python(path: str) -> bool:
    """Python itself, or a script for it."""
    return bool(launch.PYTHON.fullmatch(path) or re.search(rb"python[\d.]*\b", launch.shebang(Path(path))))


def make_the_missing(folder: Path) -> None:
    """For the end of PATH. The tracer leads a call of one elsewhere, and `source activate` finds nothing to do."""
    folder.mkdir()
    for name in IF_MISSING:
        (folder / name).write_text("#!/bin/sh\n")
        os.chmod(folder / name, 0o700)
