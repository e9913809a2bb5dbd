"""Where a command runs: a leading `cd FOLDER &&`, and the Python that it names."""

import os
import re
import shlex
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

from sweepgrad.errors import BadInput
from sweepgrad.spec import launch
from sweepgrad.spec.cell import Cell

CD = re.compile(r"""\(?\s*cd\s+((?:'[^']*'|"[^"]*"|\\.|[^\s;&])+)\s*(?:&&|;)\s*""")
NEEDS = {"python": (3, 11), "torch": (2, 6), "numpy": (1, 26)}  # the oldest releases, as in pyproject.toml
ASK = """
import sys
print("python", "%d.%d" % sys.version_info[:2])
from importlib import metadata
for name in ("torch", "numpy"):
    print(name, *[found.version for found in metadata.distributions(name=name)][:1])
"""
ANSWER_S = 60


def separated(cell: Cell) -> Cell:
    """With the folder and the Python of its command in `workdir` and `python`. Raises BadInput if either is no use."""
    text, workdir = cell.script or "", cell.workdir
    if (found := CD.match(text)) and not launch.EXPANDED.search(found[1]):
        text = text[found.end() :].removesuffix(")" if text.startswith("(") else "")
        workdir = os.path.expanduser(shlex.split(found[1])[0])
    if workdir and not (cell.prepared or os.path.isdir(workdir)):
        raise BadInput(f"There is no folder {Path(workdir).absolute()} to run it in. Check the path.")
    cell = replace(cell, script=text, workdir=workdir)
    if launch.needs_a_shell(text, workdir):
        return cell
    cell = replace(cell, python=cell.python or _named_by(cell))
    if cell.python and cell.resume_with is not None:
        fix = "Install sweepgrad there, and check the resume in an audit of its own."
        raise BadInput(f"resume_with={cell.resume_with} cannot be checked on another Python, {cell.python}. {fix}")
    if cell.python:
        _require_what_is_needed(cell.python)
    return cell


def _named_by(cell: Cell) -> str | None:
    """A path to a Python, or to a launcher beside one, unless that is sweepgrad's own."""
    program = next(iter(launch.split_variables(cell.words())[1]), "")
    is_python = bool(launch.PYTHON.fullmatch(program))
    if "/" not in program or not (is_python or os.path.basename(program) in launch.LAUNCHERS):
        return None
    path = os.path.abspath(Path(cell.workdir or ".", os.path.expanduser(program)))  # A link keeps its environment.
    python = Path(path) if is_python else Path(path).with_name("python")
    is_our_own = python.exists() and python.parent.samefile(Path(sys.executable).parent)
    return None if is_our_own and python.samefile(sys.executable) else str(python)


def _require_what_is_needed(python: str) -> None:
    try:
        done = subprocess.run(
            [python, "-c", ASK], capture_output=True, text=True, timeout=ANSWER_S, cwd="/", check=False
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise BadInput(f"{python} cannot be run: {getattr(error, 'strerror', 'it hung')}. Check the path.") from None
    versions = dict(line.partition(" ")[::2] for line in done.stdout.splitlines())
    for name, oldest in NEEDS.items():
        if tuple(map(int, re.findall(r"\d+", versions.get(name, ""))[:2])) < oldest:
            has = f"{name} {versions[name]}" if versions.get(name) else f"no {name}"
            wanted = ", ".join(f"{name} {major}.{minor}" for name, (major, minor) in NEEDS.items())
            raise BadInput(f"{python} has {has}. It needs at least {wanted}, and the script's own libraries.")
