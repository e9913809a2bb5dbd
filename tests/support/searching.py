"""The scripts of tests/searches, and the same run without sweepgrad."""

import os
import re
import shlex
import shutil
import subprocess
import sys

from driving import ROOT

TWO_RANKS = "torchrun --nproc_per_node 2 --master_addr 127.0.0.1 --standalone"
SCRIPT = f'script="{TWO_RANKS} train.py"'


def with_the_scripts(folder):
    shutil.copytree(ROOT / "tests/searches/scripts", folder, dirs_exist_ok=True)
    return folder


def alone(folder, command):
    """The numbers that train.py printed, in order, by name."""
    with_the_scripts(folder)
    path = {"PATH": f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"}
    done = subprocess.run(
        shlex.split(command), cwd=folder, env=os.environ | path, capture_output=True, text=True, check=False
    )
    found = {}
    for name, value in re.findall(r"([\w/]+)=(\S+)", done.stdout):
        found.setdefault(name, []).append(float(value))
    assert "graphs" in found, done.stderr
    return found
