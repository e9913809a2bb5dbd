"""Run a shell command in a rank's sandbox, with no torch and no sweep around it.

As a program: python sandboxed.py SWEEP_FOLDER SETTINGS_AS_JSON COMMAND
"""

import json
import os
import subprocess
import sys
import uuid
from dataclasses import dataclass
from pathlib import Path

from sweepgrad.folder.round import Round
from sweepgrad.folder.store import Store
from sweepgrad.sandbox import aftermath, stamps
from sweepgrad.sandbox.entry import Sandbox
from sweepgrad.spec.cell import Cell


def sandbox(folder, is_replay=False, **keys):
    store = Store(folder)
    cell, round = store.cell("cell"), Round(store.jobs / "job" / f"round-{uuid.uuid4().hex[:8]}")
    for path in (cell.path, round.path):
        path.mkdir(parents=True, exist_ok=True)
    cell.discard_script_files(is_replay)
    return Sandbox(Cell.read({"script": "train.py"} | keys), cell, round, is_replay)


@dataclass
class Ran:
    output: str
    held_back: str
    inputs: dict
    cell: Path


def run(command, cwd, folder, env=None, status=0, first="", **keys):
    """`first` is Python that runs before the sandbox is entered."""
    arguments = [sys.executable, __file__, folder, json.dumps(keys), command, first]
    options = {"cwd": cwd, "env": os.environ | (env or {}), "timeout": 120, "stdin": subprocess.DEVNULL}
    done = subprocess.run(
        arguments, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False, **options
    )
    assert done.returncode == status, done.stdout
    return Ran(done.stdout, *json.loads(Path(folder, "ran.json").read_text()), Store(folder).cell("cell").path)


if __name__ == "__main__":
    folder, keys, command, first = sys.argv[1:]
    exec(first)
    own = sandbox(folder, **json.loads(keys))
    if not (pid := os.fork()):
        own.enter(0)
        os.execvp("bash", ["bash", "-ec", command])
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    if status == 0:
        own.round.file("done", 0).write_text("{}")
    aftermath.clear(own)
    notes = own.round.notes()
    found = [" ".join(aftermath.held_back(notes)), stamps.of(own, {})]
    Path(folder, "ran.json").write_text(json.dumps(found))
    own.round.discard()
    sys.exit(status)
