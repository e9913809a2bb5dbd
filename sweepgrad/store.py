"""Owns every path in a sweep's folder. docs/folder.md describes the format."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import json
import math
import os
import shutil
import time
import uuid
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import IO, Any

from sweepgrad.errors import BadInput

FORMAT = 1
Json = dict[str, Any]


@dataclass(frozen=True)
class Entry:
    """A cell as it was submitted."""

    settings: Json
    source: str  # the fingerprint of its task or script
    reference: str | None  # its own id if it is one; None for a script without a twin
    skipped: str | None
    command: str  # runs this cell alone


@dataclass(frozen=True)
class Plan:
    name: str
    nonce: str  # keeps this sweep's W&B runs and Slurm jobs apart from all others
    command: str
    cells: list[str]  # the ids that were asked for, in grid order
    varying: list[str]  # keys that differ between them; `task_args.NAME` for a task's argument
    entries: dict[str, Entry]  # with those of earlier grids, whose jobs may still run
    wandb: Json  # mode, project, entity

    @property
    def references(self) -> list[str]:
        wanted = (self.entries[cell] for cell in self.cells if not self.entries[cell].skipped)
        return list(dict.fromkeys(entry.reference for entry in wanted if entry.reference))

    @property
    def runnable(self) -> list[str]:
        """Every cell that this grid runs, once each, references first."""
        return [cell for cell in dict.fromkeys(self.references + self.cells) if not self.entries[cell].skipped]

    def keys(self, cell: str) -> Json:
        """The cell's value for each key that varies."""
        return {key: setting(self.entries[cell].settings, key) for key in self.varying}

    def label(self, cell: str) -> str:
        if self.entries[cell].reference == cell and cell not in self.cells:
            alike = [self.keys(other) for other in self.references]
            own = {key: value for key, value in self.keys(cell).items() if any(k[key] != value for k in alike)}
            return " ".join(["reference", *(f"{key}={show(value)}" for key, value in own.items())])
        settings = self.entries[cell].settings
        keys = self.keys(cell) or {key: settings[key] for key in ("world_size", "accum_steps", "amp")}
        return " ".join(f"{key}={show(value)}" for key, value in keys.items())


def setting(settings: Json, key: str) -> Any:
    group, _, name = key.partition(".")
    return settings[group].get(name) if name else settings[group]


def show(value: Any) -> str:
    """A setting as a user would type it."""
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"), ensure_ascii=False)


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


def finite(value: Any) -> Any:
    """Strict JSON has no NaN or infinity: they become null."""
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, dict):
        return {key: finite(item) for key, item in value.items()}
    return [finite(item) for item in value] if isinstance(value, list | tuple) else value


@contextlib.contextmanager
def replacing(path: Path, durable: bool = True) -> Iterator[IO[bytes]]:
    """Write, then rename: a reader sees the old file or the whole new one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}")
    try:
        with open(draft, "wb") as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_text(path: Path, text: str, durable: bool = True) -> None:
    with replacing(path, durable) as file:
        file.write(text.encode("utf-8", "backslashreplace"))


def write_json(path: Path, data: Json, durable: bool = True, indent: int | None = None) -> None:
    write_text(path, json.dumps(finite(data), allow_nan=False, indent=indent) + "\n", durable)


def read_json(path: Path) -> Json | None:
    """None for a file that is missing or cut short."""
    try:
        data = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return None
    return data if isinstance(data, dict) else None


def read_lines(path: Path) -> Iterator[str]:
    """The complete lines of a file that may be missing, or still being written."""
    with contextlib.suppress(FileNotFoundError), open(path, encoding="utf-8") as file:
        yield from (line for line in file if line.endswith("\n"))


def tail(path: Path, lines: int = 20) -> str:
    try:
        with open(path, "rb") as file:
            file.seek(max(0, path.stat().st_size - 16384))
            return "\n".join(file.read().decode(errors="replace").splitlines()[-lines:])
    except OSError:
        return ""
