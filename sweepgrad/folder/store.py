"""Every path in a sweep's folder, and its locks."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import json
import os
import shutil
import time
import uuid
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import IO

from sweepgrad.errors import BadInput
from sweepgrad.folder.files import Json, read_json, read_lines, write_json
from sweepgrad.folder.plan import Entry, Plan

FORMAT = 1


class CellFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.record_file = path / "record.json"
        self.verdict_file = path / "verdict.json"
        self.history_file = path / "history.jsonl"
        self.weights_file = path / "weights.pt"
        self.checkpoints = path / "checkpoints"
        self.published_file = path / "published.json"  # what W&B has of this cell
        self.inputs_file = path / "inputs.json"  # the files that its task read
        self.generation_file = path / "generation.json"
        self.too_large_file = path / "split-check-was-killed"

    def log(self, rank: int, quiet: bool = False) -> Path:
        return self.path / f"{'quiet-' * quiet}rank{rank}.log"

    def ledger(self, rank: int, quiet: bool = False) -> Path:
        """`quiet` is a script's short second run, in fp32 and with randomness held still."""
        return self.path / f"{'quiet-' * quiet}ledger{rank}.jsonl"

    def finish(self, record: Json) -> None:
        """Writing the record is what finishes a cell. It vouches for the files that were written before it."""
        files = [] if record.get("error") else sorted(self.path.glob("*.jsonl"))
        sizes = {path.name: path.stat().st_size for path in files}
        write_json(self.record_file, record | {"files": sizes, "stamp": uuid.uuid4().hex, "finished_at": time.time()})
        if not record.get("error"):
            shutil.rmtree(self.checkpoints, ignore_errors=True)

    def record(self) -> Json | None:
        """None unless the cell has ended, well or badly, and all its files are whole."""
        record = read_json(self.record_file)
        try:
            whole = record and all((self.path / name).stat().st_size == size for name, size in record["files"].items())
        except (OSError, KeyError):
            return None
        return record if whole else None

    def generation(self) -> int:
        """How often the cell has started over on other data."""
        return (read_json(self.generation_file) or {}).get("generation", 0)

    def start_over(self) -> None:
        write_json(self.generation_file, {"generation": self.generation() + 1})
        shutil.rmtree(self.checkpoints, ignore_errors=True)
        for path in (self.history_file, self.inputs_file):
            path.unlink(missing_ok=True)

    def history(self) -> list[Json]:
        """A row for each update so far, and a row 0 if there was an evaluation before the first."""
        return [json.loads(line) for line in read_lines(self.history_file)]


class Store:
    def __init__(self, path: Path | str) -> None:
        self.path = Path(path).expanduser().absolute()
        self.plan_file = self.path / "sweep.json"
        self.results_file = self.path / "results.json"
        self.report_file = self.path / "report.html"
        self.summary_file = self.path / "summary.md"
        self.jobs = self.path / "jobs"
        self.submitit = self.jobs / "submitit"
        self.wandb = self.path / "wandb"
        self.tracking_file = self.path / "wandb.json"  # the saved view, and an outage if there was one

    def cell(self, cell: str) -> CellFolder:
        return CellFolder(self.path / "cells" / cell)

    def plan(self) -> Plan:
        data = read_json(self.plan_file)
        damaged = BadInput(f"{self.plan_file} is damaged. Delete it and run the sweep again: finished cells are kept.")
        if data is None and self.plan_file.exists():
            raise damaged
        if data is None:
            newest = max(self.path.glob("*/sweep.json"), key=os.path.getmtime, default=None)
            fix = f"The newest sweep in it is {newest.parent}" if newest else "Give the hydra.sweep.dir."
            raise BadInput(f"{self.path} is not a sweep's folder: it has no sweep.json. {fix}")
        if "format" not in data:
            raise BadInput(f"{self.plan_file} is not a sweep's. Choose another folder.")
        if (found := data.pop("format")) != FORMAT:
            raise BadInput(f"{self.path} has format {found}, and this sweepgrad reads {FORMAT}. Upgrade sweepgrad.")
        try:
            data["entries"] = {cell: Entry(**entry) for cell, entry in data["entries"].items()}
            return Plan(**data)
        except (AttributeError, KeyError, TypeError):
            raise damaged from None

    def save_plan(self, plan: Plan) -> None:
        write_json(self.plan_file, {"format": FORMAT} | asdict(plan))

    @contextlib.contextmanager
    def lock(self, name: str, wait: bool = True) -> Iterator[bool]:
        """Yields whether the lock was taken. It goes when its holders do, however they die."""
        (self.path / "locks").mkdir(parents=True, exist_ok=True)
        with open(self.path / "locks" / name, "a") as file:
            yield _flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))


def _flock(file: IO[str], operation: int) -> bool:
    try:
        fcntl.flock(file, operation)
    except BlockingIOError:
        return False
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):  # Lustre may be mounted without locks.
            raise
    return True
