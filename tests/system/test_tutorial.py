"""The commands of the tutorial and of the README's first screen, typed into one shell as they stand on the page."""

import contextlib
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import cluster
import pytest
from driving import ROOT, Sweep
from wandb_server import Server

from sweepgrad.diagnosis.causes import CAUSES

ANSWERS = re.compile("|".join([r"train\.py:\d+", "equivalent", "differs", r"\d+ changed", *(c.id for c in CAUSES)]))
DONE = "The command ended with "


def steps(page):
    """Each command in the page's console blocks, with the output that stands under it."""
    blocks = re.findall(r"^```console\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
    typed = re.split(r"^\$ ", "".join(blocks).replace("\\\n", ""), flags=re.MULTILINE)[1:]
    return [step.split("\n", 1) for step in typed]


@pytest.fixture
def clone(tmp_path):
    """What a clone holds once `./run` has installed into it, with this environment for its own."""
    if not Path(sys.prefix, "bin", "activate").exists():
        pytest.skip("the tutorial activates a virtual environment, and the tests run in none")
    folder = tmp_path / "clone"
    shutil.copytree(ROOT / "examples", folder / "examples")
    for name in ("run", "pyproject.toml"):
        shutil.copy2(ROOT / name, folder)
    (folder / ".venv").mkdir()
    for name in ("bin", "lib", "pyvenv.cfg"):
        (folder / ".venv" / name).symlink_to(Path(sys.prefix, name))
    (folder / ".venv" / "installed").touch()
    return folder


@contextlib.contextmanager
def shell(clone, env):
    """Yields a function that types a command, which must succeed and give the answers that the page shows."""
    env = os.environ | env | {"HOME": str(clone.parent), "CUDA_VISIBLE_DEVICES": ""}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(["bash"], cwd=clone, env=env, text=True, **pipes) as bash:

        def type_in(command, shown):
            print(f"{command} </dev/null; echo {DONE}$?", file=bash.stdin, flush=True)
            output = ""
            while DONE not in output and (line := bash.stdout.readline()):
                output += line
            assert output.endswith(f"{DONE}0\n"), f"{command}\n{output}"
            assert set(ANSWERS.findall(shown)) <= set(ANSWERS.findall(output)), f"{command}\n{output}"

        yield type_in


def verdicts(folder):
    return [cell["verdict"] for cell in Sweep(folder).cells]


def test_the_tutorial(clone):
    page, home = steps(ROOT / "docs" / "tutorial.md"), clone.parent / "sweepgrad-tutorial"
    no_slurm = cluster.unavailable()
    with (
        contextlib.nullcontext() if no_slurm else cluster.running() as slurm,
        Server() as server,
        shell(clone, slurm.env if slurm else {}) as type_in,
    ):
        logged_in = " ".join(f"{name}={value}" for name, value in server.env.items())
        for command, shown in page:
            if no_slurm:
                command = command.replace("hydra/launcher=slurm", "")  # as the page says
            type_in(f"{logged_in} {command}" if " sync " in command else command, shown)
        assert server.runs.keys() == {cell["id"] for cell in Sweep(home / "layouts").cells} and server.views

    assert [verdicts(audit) for audit in sorted(home.glob("sweeps/*"))] == [["differs"], ["equivalent"]]
    assert verdicts(home / "layouts") == ["equivalent", "differs"] * 2
    right, wrong = Sweep(home / "layouts").cells[2:]
    assert wrong["loss"] < right["loss"] and "gradient_scale" in (home / "layouts" / "report.html").read_text()
    assert verdicts(home / "mended") == ["equivalent"]
    assert no_slurm or Sweep(home / "mended").cell()["provenance"]["slurm_job"]


@pytest.mark.thorough
def test_the_readmes_audit(clone):
    ((command, shown),) = steps(ROOT / "README.md")
    with shell(clone, {}) as type_in:
        type_in(command, shown)
    assert [verdicts(audit) for audit in clone.glob("sweeps/*")] == [["differs"]]
