"""How ranks and their supervisor signal each other: small files in a folder that is new for each round.

A round is one launch of a job's ranks. It ends when they have run their cells, or at the first failure.
"""

from __future__ import annotations

import contextlib
import json
import os
import resource
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

from sweepgrad.folder.files import Json, delete, exists, open_fresh, read_json, write_json

BEAT_SECONDS = 0.5
IN_MEMORY = "/dev/shm"
NEXT_LOG = b"\0sweepgrad: what follows goes to "  # in a rank's output, before a path and another NUL
SIDE_BY_SIDE = "cells ran side by side (to time each alone, run into a new folder with hydra.launcher.cells_at_once=1)"
SPLIT_PHASE = "split check"  # the one phase that may need more memory than training
AGAIN_PHASE = "starting again"  # The rank has left a marker that changes the next try, and is about to fail.


class Round:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.orders_file = path / "orders.json"
        self.address_file = path / "address.json"
        self.pause_file = path / "pause"
        self.listening = path / "listening"  # a file for each port that a script's processes serve
        self._notes: list[Json] = []
        self._offsets: dict[Path, int] = {}  # how far each journal has been read

    def file(self, kind: str, rank: int) -> Path:
        """kind: pulse (its heartbeat), failure (it raised), death (it was killed), stack, output, journal, stepped,
        calls (its collectives), config (what its script gave a logger),
        standstill (where it stands, if it makes no collective), left or done.
        """
        return self.path / f"{kind}-{rank}"

    def survey_file(self, name: str) -> Path:
        """It lies in the job's folder, for later rounds too."""
        return self.path.parent / f"gpus-{name}.json"

    def read(self, kind: str) -> dict[int, Json]:
        found = {int(path.name.rpartition("-")[2]): read_json(path) for path in self.path.glob(f"{kind}-*")}
        return {rank: data for rank, data in sorted(found.items()) if data is not None}

    def journal(self, writer: int) -> Journal:
        """`writer` is a rank, or a process's id. On NFS, two nodes cannot safely append to one file."""
        return Journal(self.file("journal", writer))

    def notes(self, kind: str | None = None) -> list[Json]:
        """All that is in the ranks' journals so far. A later call gives the same ones first."""
        for path in self.path.glob("journal-*"):
            with contextlib.suppress(OSError), open_fresh(path) as file:
                file.seek(self._offsets.get(path, 0))
                lines = [line for line in file if line.endswith(b"\n")]
                self._offsets[path] = self._offsets.get(path, 0) + sum(map(len, lines))
                self._notes += json.loads(b"[" + b",".join(lines) + b"]")
        return [note for note in self._notes if note["kind"] == kind] if kind else self._notes

    def temporary_trees(self) -> dict[str, Path]:
        """For each of this node's temporary folders, the one in it that takes what a script writes there."""
        named = (tempfile.gettempdir(), "/tmp", IN_MEMORY)
        roots = [os.path.realpath(root) for root in named if os.access(root, os.W_OK)]
        return {root: Path(root, f".sweepgrad-{self.path.name}") for root in roots}

    def discard(self) -> None:
        for folder in (*self.temporary_trees().values(), self.path):
            delete(folder)


class Journal:
    """What a rank or its tracer notes for the supervisor: the files that it read, and what it was kept from doing."""

    def __init__(self, path: Path) -> None:
        self._file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)

    def note(self, kind: str, **details: object) -> None:
        os.write(self._file, json.dumps({"kind": kind} | details).encode() + b"\n")

    def close(self) -> None:
        os.close(self._file)


@dataclass(frozen=True)
class Survey:
    """What a node's GPUs are good for."""

    names: list[str] = field(default_factory=list)  # of those that can be used
    problem: str | None = None  # why none can
    unused: bool = False  # The node does have GPUs, so the problem is worth a warning.

    def ran_on(self, gpu: int | None, backend: str | None) -> Json:
        """The fields of a cell's result, for one that ran on the GPU with this index, or on a CPU."""
        return {"hardware": "CPU" if gpu is None else self.names[gpu], "backend": backend, "cpu_fallback": self.problem}


@dataclass(frozen=True)
class Activity:
    """What an unfinished cell is doing, or waiting for."""

    text: str
    running: bool = False
    step: int = 0
    steps: int | None = None
    loss: float | None = None  # of a script


@dataclass(frozen=True)
class Standing:
    """How far a cell has come, finished or not."""

    step: int | None
    steps: int | None  # while it runs
    loss: float | None  # in the latest update
    job: str  # its id and state on Slurm


class Heartbeat:
    """Tells the supervisor what a rank is doing. If no rank writes for long enough, the cell has hung."""

    def __init__(self, round: Round, rank: int) -> None:
        self.round, self.rank = round, rank
        self.state: Json = {"cell": None, "phase": "start", "step": 0, "steps": None}
        self.told_to_pause = False
        self._written = 0.0

    def enter(self, cell: str, log: Path) -> None:
        """From here on, a failure is this cell's, and the supervisor carries all output to its log."""
        log.parent.mkdir(parents=True, exist_ok=True)
        log.touch()
        sys.stdout.flush()
        sys.stderr.flush()
        output = os.open(self.round.file("output", self.rank), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        os.write(output, NEXT_LOG + os.fsencode(log) + b"\0")
        os.dup2(output, 1)
        os.dup2(output, 2)
        os.close(output)
        self.announce(cell=cell, log=str(log), phase="setup", step=0, steps=None)

    def announce(self, **state: object) -> None:
        self.state.update(state)
        self._written = time.monotonic()
        now = {"time": time.time(), "peak": 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss}
        write_json(self.round.file("pulse", self.rank), self.state | now, durable=False)
        self.told_to_pause = self.told_to_pause or exists(self.round.pause_file)

    def beat(self, **state: object) -> None:
        """Cheap enough for an inner loop. The first update is told at once, since other cells may wait for it."""
        first = not self.state["step"] and state.get("step")
        self.state.update(state)
        if first or time.monotonic() - self._written > BEAT_SECONDS:
            self.announce()
