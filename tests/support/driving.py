"""Run sweepgrad as a user would, and read what it wrote."""

import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest

ROOT = Path(__file__).parents[2]
SUPPORT = ROOT / "tests" / "support"
TASKS = ROOT / "tests" / "causes" / "tasks"
SCRIPTS = ROOT / "tests" / "causes" / "scripts"


def command(*arguments):
    return [sys.executable, "-m", "sweepgrad", *map(str, arguments)]


def sweepgrad(*arguments, cwd=None, env=None, timeout=600):
    environment = os.environ | (env or {})
    return subprocess.run(
        command(*arguments), cwd=cwd, env=environment, capture_output=True, text=True, timeout=timeout, check=False
    )


def _refuse_constant(name):
    raise AssertionError(f"{name} is not strict JSON")


@dataclass
class Sweep:
    folder: Path
    done: subprocess.CompletedProcess | None = None

    @property
    def results(self):
        return json.loads((self.folder / "results.json").read_text(), parse_constant=_refuse_constant)

    @property
    def cells(self):
        return self.results["cells"]

    def where(self, **config):
        """The cells with these settings; a task's arguments count as settings."""
        return [c for c in self.cells if (c["config"] | c["config"]["task_args"]).items() >= config.items()]

    def cell(self, **config):
        (cell,) = self.where(**config)
        return cell

    def path(self, cell):
        return self.folder / "cells" / cell["id"]

    def history(self, cell):
        lines = (self.path(cell) / "history.jsonl").read_text().splitlines()
        return [json.loads(line, parse_constant=_refuse_constant) for line in lines]


def sweep_arguments(folder, *overrides):
    """On the CPU and with W&B disabled, unless the overrides say otherwise."""
    return ["-m", "wandb.mode=disabled", "device=cpu", *overrides, f"hydra.sweep.dir={folder}"]


def sweep(folder, *overrides, status=0, cwd=None, env=None):
    done = sweepgrad(*sweep_arguments(folder, *overrides), cwd=cwd or folder.parent, env=env)
    assert done.returncode == status, done.stdout + done.stderr
    return Sweep(folder, done)


def causes(cell):
    return [cause["id"] for cause in cell["causes"]]


def check(cell, name):
    return next(found for found in cell["checks"] if found["name"] == name)


def first_and_thorough(first, *others):
    """A test's parameters, of which `./run test` takes only the first."""
    return [first, *(pytest.param(other, marks=pytest.mark.thorough) for other in others)]


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)
    return found


def marked_processes(mark):
    """Live processes that inherited SWEEPGRAD_TEST_MARK=mark, and so descend from one command of a test."""
    found = []
    for process in psutil.process_iter():
        try:
            if process.environ().get("SWEEPGRAD_TEST_MARK") == mark and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
        except psutil.Error:
            continue
    return found
