"""Every path in a sweep's folder, and its locks."""

from __future__ import annotations

import contextlib
import fcntl
import functools
import json
import os
import re
import shlex
import shutil
import time
import uuid
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path

from sweepgrad.errors import BadInput
from sweepgrad.folder.files import Json, delete, exists, read_json, read_lines, size, write_json
from sweepgrad.folder.history import History
from sweepgrad.folder.plan import FORMAT, Plan
from sweepgrad.ledger import Ledger, Role, decode
from sweepgrad.spec import values

PLAN_START = b'{"format"'  # A sweep.json that starts otherwise is someone else's, and not a damaged one.
TOP_FILES = ("sweep.json", "results.json", "results.csv", "report.html", "summary.md", "provenance.json", "wandb.json")
TOP_NAMES = (*TOP_FILES, "tune.json", "cells", "jobs", "locks")
# Many files of predictions start with id and label too, and a spreadsheet that saves this one drops the quotes.
CSV_HEADER = re.compile(rb'(\xef\xbb\xbf)?"id","label",(?=.*"verdict")(?=.*"grad_error")', re.DOTALL)


class ScriptFiles:
    """What one run of a script has written and deleted."""

    def __init__(self, path: Path) -> None:
        self.inside = path / "files"  # stands for the working directory
        self.outside = path / "files-elsewhere"  # stands for /
        self.deleted = path / "files-deleted"  # a small file for each deleted path, which holds that path


class ResumeFolder:
    """The runs that check a cell's resume."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.work = path / "work"  # It is there only while they run.
        self.orders_file = self.work / "orders.json"
        self.accesses_file = self.work / "accesses.json"  # what the last one did with the files
        self.files = self.work / "files"  # all that the unbroken run had written by its checkpoint

    def random_states(self, rank: int) -> Path:
        return self.work / f"random{rank}.pickle"

    def ledger(self, rank: int, role: str) -> Path:
        return self.path / f"{role}-ledger{rank}.jsonl"

    def ledgers(self) -> list[Path]:
        return sorted(self.path.glob("*-ledger*.jsonl"))

    def read_runs(self, ranks: int) -> dict[str, Ledger]:
        """By role."""
        paths = {role: [self.ledger(rank, role) for rank in range(ranks)] for role in Role.of_a_resume()}
        whole = {role: own for role, own in paths.items() if all(map(exists, own))}
        return {role: Ledger(map(decode, read_lines(path)) for path in own) for role, own in whole.items()}


class CellFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.record_file = path / "record.json"
        self.verdict_file = path / "verdict.json"
        self.history_file = path / "history.jsonl"
        self.curves_file = path / "curves.json"  # the history, thinned for the report
        self.divergence_file = path / "divergence.json"  # whether a long history's loss has diverged
        self.readings = path / "readings"  # what a script's ranks measure and log, until its history has it all
        self.config_file = path / "script_config.json"  # what it gave its logger
        self.held_back_file = path / "held_back.json"  # what a plain run was kept from writing or sending
        self.weights_file = path / "weights.pt"
        self.checkpoints = path / "checkpoints"
        self.tape = path / "tape"  # a script's weights and examples, while its replays run
        self.scratch = path / "scratch"  # what the running replay has written
        self.resume = ResumeFolder(path / "resume")
        self.spares = _spares(path.parent)
        self.published_file = path / "published.json"  # what W&B has of this cell
        self.standing_file = path / "standing.json"  # what W&B is told of it beside other cells
        self.usage_folder = path / "system"  # what its ranks used of their machines
        self.inputs_file = path / "inputs.json"  # the files that it used
        self.generation_file = path / "generation.json"
        self.too_large_file = path / "split-check-was-killed"
        self.one_block_file = path / "shard-as-one-block"  # FSDP failed block by block
        self.crowded_file = path / "ran-beside-others"
        self.fit_file = path / "fit.json"  # how far a reference's batch had to be split
        self.load_file = path / "load.json"  # whether other programs kept the cores busy while a search timed it

    def log(self, rank: int, replay: str | None = None) -> Path:
        return self.path / (f"{replay}-rank{rank}.log" if replay else f"rank{rank}.log")

    def replay_logs(self, rank: int) -> list[Path]:
        return sorted(self.path.glob(self.log(rank, "*").name))

    def ledger(self, rank: int, replay: str | None = None) -> Path:
        """`replay` is the name of one of a script's short runs."""
        return self.path / (f"{replay}-ledger{rank}.jsonl" if replay else f"ledger{rank}.jsonl")

    def usage(self, rank: int) -> Path:
        return self.usage_folder / f"rank{rank}.jsonl"

    def script_files(self, of_a_replay: bool) -> ScriptFiles:
        return ScriptFiles(self.scratch if of_a_replay else self.path)

    def discard_script_files(self, of_a_replay: bool) -> None:
        files = self.script_files(of_a_replay)
        for tree in [self.scratch] if of_a_replay else [files.inside, files.outside, files.deleted]:
            delete(tree)

    def replay_files(self, replay: str = "*") -> list[Path]:
        return sorted(self.path.glob(f"{replay}-ledger*.jsonl"))

    def finish(self, record: Json) -> None:
        """Writing the record is what finishes a cell. It lists the size of each file, so that a cut one is noticed."""
        files = [] if record.get("error") else sorted(self.path.glob("*.jsonl"))
        sizes = {path.name: size(path) for path in files}
        write_json(self.record_file, _stamped(record) | {"format": FORMAT, "files": sizes})
        if not record.get("error"):
            shutil.rmtree(self.checkpoints, ignore_errors=True)

    def fail_unless_finished(self, record: Json) -> bool:
        """False if there is a record, even one that this node cannot see yet: it is the file server that decides."""
        self.path.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileExistsError), open(self.record_file, "x", encoding="utf-8") as file:
            json.dump(_stamped(record), file)
            return True
        return False

    def record(self) -> Json | None:
        """None unless the cell has ended, well or badly, and all its files are whole."""
        record = read_json(self.record_file)
        if not record or "files" not in record:
            return None
        return record if all(size(self.path / name) == length for name, length in record["files"].items()) else None

    def read_ledger(self, ranks: int, replay: str | None = None) -> Ledger | None:
        """None unless every rank has written one."""
        paths = [self.ledger(rank, replay) for rank in range(ranks)]
        return Ledger(map(decode, read_lines(path)) for path in paths) if all(map(exists, paths)) else None

    def read_replays(self) -> dict[str, Ledger]:
        """By name."""
        ranks = Counter(path.name.partition("-")[0] for path in self.replay_files())
        return {name: ledger for name, count in ranks.items() if (ledger := self.read_ledger(count, name))}

    def history(self) -> Iterator[Json]:
        """A row for each update so far, and a row 0 if there was an evaluation before the first."""
        return History(self.history_file).rows()

    def inputs(self) -> dict[str, str]:
        """A stamp of each data file and module that this cell used when it last ran."""
        return read_json(self.inputs_file) or {}

    def generation(self) -> int:
        """How often the cell has started over on other data."""
        return (read_json(self.generation_file) or {}).get("generation", 0)

    def note_a_neighbour(self) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        self.crowded_file.touch()

    def forget_neighbours(self) -> None:
        """Before a new try. One that goes on from a checkpoint keeps the timings in it."""
        if not self.checkpoints.exists():
            self.crowded_file.unlink(missing_ok=True)

    def start_over(self) -> None:
        """Throws away what was trained on data that has since changed."""
        write_json(self.generation_file, {"generation": self.generation() + 1})
        for folder in (self.checkpoints, self.usage_folder, self.readings):
            shutil.rmtree(folder, ignore_errors=True)
        for path in (self.history_file, self.inputs_file):
            path.unlink(missing_ok=True)


@functools.lru_cache(maxsize=256)
def _cell_folder(cells: Path, cell: str) -> CellFolder:
    """Whoever follows a sweep asks for the same few again and again, and their paths take long to make."""
    return CellFolder(cells / cell)


def _spares(cells: Path) -> Path:
    """What a script's runs and looks hand on while a sweep runs, such as unchanged copies of the user's large files."""
    return (cells.parents[1] if cells.parts[-3:] == ("cells", "looks", "cells") else cells) / "spares"


def _stamped(record: Json) -> Json:
    return record | {"files": {}, "stamp": uuid.uuid4().hex, "finished_at": time.time()}


class Store:
    def __init__(self, path: Path | str) -> None:
        self.path = values.path("hydra.sweep.dir", path)
        self.plan_file = self.path / "sweep.json"
        self.results_file = self.path / "results.json"
        self.csv_file = self.path / "results.csv"
        self.provenance_file = self.path / "provenance.json"
        self.report_file = self.path / "report.html"
        self.summary_file = self.path / "summary.md"
        self.jobs = self.path / "jobs"
        self.submitit = self.jobs / "submitit"
        self.cells = self.path / "cells"
        self.looks = self.cells / "looks"  # a sweep of its own: the short runs that a pasted command is read from
        self.timings = self.cells / "timings"  # likewise: the brief runs of `sweepgrad tune`
        self.spares = _spares(self.cells)
        self.tuning_file = self.path / "tune.json"
        self.locks = self.path / "locks"
        self.saved_tasks = self.path / "saved_tasks"
        self.wandb = self.path / "wandb"
        self.tracking_file = self.path / "wandb.json"  # the saved view, and an outage if there was one

    def cell(self, cell: str) -> CellFolder:
        return _cell_folder(self.cells, cell)

    def plan(self) -> Plan:
        data = read_json(self.plan_file)
        damaged = BadInput(f"{self.plan_file} is damaged. Delete it and run the sweep again: finished cells are kept.")
        if data is None and self.plan_file.is_file():
            with open(self.plan_file, "rb") as file:
                if PLAN_START.startswith(file.read(len(PLAN_START)).rstrip(b"\0")):
                    raise damaged
        if not self.plan_file.exists():
            newest = max(self.path.glob("*/sweep.json"), key=os.path.getmtime, default=None)
            fix = f"The newest sweep in it is {newest.parent}" if newest else "Give the hydra.sweep.dir."
            raise BadInput(f"{self.path} is not a sweep's folder: it has no sweep.json. {fix}")
        if data is None or "format" not in data:
            raise BadInput(f"{self.plan_file} is not a sweep's. Choose another folder.")
        if (found := data["format"]) not in range(1, FORMAT + 1):
            raise BadInput(
                f"{self.path} has format {found}, and this sweepgrad reads up to {FORMAT}. Upgrade sweepgrad."
            )
        try:
            return Plan.from_json(data)
        except (AttributeError, KeyError, TypeError):
            raise damaged from None

    def how_to_go_on(self) -> str:
        """A sentence, for the kind of command that started this sweep."""
        folder = shlex.quote(str(self.path))
        if self.plan().is_audit:
            return f"To go on, run the same command, beginning `sweepgrad audit --dir {folder}`."
        return f"To go on, run the same command with hydra.sweep.dir={folder}"

    def check_usable(self) -> None:
        """Raises BadInput unless a sweep can write here without harming a file that is not its own."""

        def refuse(why: str) -> BadInput:
            return BadInput(f"hydra.sweep.dir={self.path}: {why}")

        nearest = next(path for path in (self.path, *self.path.parents) if os.path.lexists(path))
        for folder in filter(os.path.lexists, (nearest, self.cells, self.locks, self.jobs)):
            if not os.path.isdir(folder) or not os.access(folder, os.W_OK):
                raise refuse(f"{folder} is not a folder that you can write to. Choose another.")
        if any(tag in str(self.path) for tag in ("%j", "%t", "%A", "%a")):
            raise refuse("submitit would replace the % and its letter. Leave out the %.")
        if self.plan_file.exists():
            self.plan()
        elif not self._holds_a_sweeps_results():
            for path in (*map(self.path.joinpath, TOP_FILES), self.jobs):
                if os.path.lexists(path):
                    raise refuse(f"it holds a {path.name} that is not a sweep's. Choose another folder.")
            if any(path not in (self.looks, self.timings, self.spares) for path in self.cells.glob("*")):
                raise refuse("it holds a folder called cells that is not a sweep's. Choose another folder.")
        self.check_reports()

    def check_reports(self) -> None:
        """Raises BadInput if something else has written over a report, as the script may when it is run by hand."""
        marks = {
            self.results_file: b'{\n "format": ',
            self.summary_file: b"### sweepgrad: ",
            self.report_file: b" sweepgrad</title>",
            self.provenance_file: b'{\n "versions": ',
        }
        heads = {path: _head(path).rstrip(b"\0") for path in marks}
        foreign = [path for path, mark in marks.items() if mark not in heads[path] and not mark.startswith(heads[path])]
        for path in foreign if self.may_write_csv() else [*foreign, self.csv_file]:
            raise BadInput(f"{path} is not the sweep's, and would be overwritten. Move it away, or delete it.")

    def may_write_csv(self) -> bool:
        head = _head(self.csv_file, 2**20).rstrip(b"\0")
        return bool(CSV_HEADER.match(head)) or not (head or self.csv_file.is_dir())

    def _holds_a_sweeps_results(self) -> bool:
        """As a sweep's folder does once a damaged sweep.json has been deleted."""
        records = (read_json(path) or {} for path in self.cells.glob("*/record.json"))
        jobs = (read_json(path) or {} for path in self.jobs.glob("*/job.json"))
        return any({"stamp", "files", "finished_at"} <= set(record) for record in records) or any(
            {"cells", "hang_timeout_s"} <= set(job) for job in jobs
        )

    def save_plan(self, plan: Plan) -> None:
        """The settings, the logs and what a script writes may hold its secrets, so these are for their owner alone."""
        private = plan.secrets.were_given
        write_json(self.plan_file, {"format": plan.format} | plan.to_json(), private=private)
        if not private:
            return
        for folder in (self.cells, self.jobs, self.saved_tasks):
            if folder != self.saved_tasks or folder.exists():
                folder.mkdir(exist_ok=True)
                with contextlib.suppress(OSError):  # Some file systems have no permissions.
                    folder.chmod(0o700)

    def lock(self, name: str, wait: bool = True) -> contextlib.AbstractContextManager[bool]:
        return locked(self.locks / name, wait)


@contextlib.contextmanager
def locked(path: Path, wait: bool = True) -> Iterator[bool]:
    """Yields whether the lock was taken. It goes when its holders do, however they die."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path, "a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            taken = True
        except OSError as error:  # Lustre, Cray's DVS and NFS may each have no locks, and each says so in its own way.
            taken = not isinstance(error, BlockingIOError)
        yield taken


def written_by_a_sweep(folder: str, names: Collection[str]) -> list[str]:
    """Those of a folder's `names` that are a sweep's, of whichever sweep."""
    if "sweep.json" in names and _head(Path(folder, "sweep.json")).startswith(PLAN_START):
        return [name for name in names if name in TOP_NAMES]
    return []


def _head(path: Path, length: int = 4096) -> bytes:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        return file.read(length)
    return b""
