"""The code, software and machines that cells ran with. docs/folder.md lists the fields.

It is measured where and when ranks start, and kept in each cell's record. A sweep's is put together from its cells'.
"""

import contextlib
import functools
import importlib.metadata
import os
import platform
import re
import socket
import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from pathlib import Path

from sweepgrad.errors import BadInput
from sweepgrad.folder import git
from sweepgrad.folder.files import Json, read_json, write_json
from sweepgrad.folder.plan import Entry, Plan
from sweepgrad.folder.round import Round
from sweepgrad.folder.store import Store
from sweepgrad.results import CellResult
from sweepgrad.spec import source
from sweepgrad.spec.values import counted
from sweepgrad.spec.version import VERSION

LIBRARIES = ("torch", "numpy", "transformers", "accelerate", "peft", "datasets", "lightning", "timm", "torchvision")
OF_THE_CODE = ("git_commit", "git_dirty", "git_changed", "git_branch", "git_remote", "code_hash")
MOST_LISTED = 8
SHORT_COMMIT = 10  # characters of a commit's hash that are shown


def note(store: Store, plan: Plan) -> None:
    """The driver's view of the code, for a job that cannot look for itself."""
    entries = {plan.entries[cell].source: plan.entries[cell] for cell in plan.all_cells}
    main = getattr(sys.modules["__main__"], "__file__", None)
    code = {name: _code(store, entry, Path(main).resolve() if main else None) for name, entry in entries.items()}
    earlier = (read_json(store.provenance_file) or {}).get("code", {})
    write_json(store.provenance_file, {"versions": versions(), "code": earlier | code}, indent=1)


def begin(store: Store, round: Round, cells: list[str], entry: Entry) -> None:
    """In the supervisor, just before ranks import the code of these cells."""
    code: Json = {}
    with contextlib.suppress(BadInput, OSError):  # If the code has gone, the ranks will say so.
        code = {} if _is_pickled(store, entry) else _code(store, entry)
    if code.get("git_dirty") is None:  # Many compute nodes have no git. Ranks refuse code that has changed since.
        code = (read_json(store.provenance_file) or {}).get("code", {}).get(entry.source, code)
    found = code | versions() | _machine() | {"started_at": f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}"}
    write_json(round.file("provenance", 0), {"cells": cells, "found": found}, durable=False)


def note_rank(round: Round, rank: int, versions: Json, gpus: list[str], own_gpu: str | None) -> None:
    """`gpus` are the names of those that this node's ranks use, and `own_gpu` is the UUID of this rank's."""
    host = socket.gethostname()
    view = f"{host} {os.environ.get('CUDA_VISIBLE_DEVICES')}"  # A scheduler may show each rank only its own GPU.
    found = {"host": host, "view": view, "versions": versions, "gpus": gpus, "own_gpu": own_gpu}
    write_json(round.file("machine", rank), found, durable=False)


def of_round(round: Round) -> Json:
    """With the ranks that have called `note_rank` so far."""
    found: Json = (read_json(round.file("provenance", 0)) or {}).get("found", {})
    if ranks := list(round.read("machine").values()):
        gpus = Counter(name for names in {rank["view"]: rank["gpus"] for rank in ranks}.values() for name in names)
        found |= ranks[0]["versions"] | {"host": ", ".join(dict.fromkeys(rank["host"] for rank in ranks))}
        found["gpus"] = " + ".join(f"{count} x {name}" for name, count in gpus.items()) or None
    return found


def of_running(store: Store, cell: str) -> Json | None:
    """Of a cell that has no record yet."""
    begun = (read_json(Round(path).file("provenance", 0)) for path in store.jobs.glob("*/round-*"))
    own = (round["found"] for round in begun if round and cell in round["cells"])
    return max(own, key=lambda found: found["started_at"], default=None)


def read(store: Store, cells: Sequence[CellResult]) -> Json:
    """The sweep's: the code of the cell that started last, and for all else each value that a cell has."""
    ended = {cell.id: cell.provenance for cell in cells if cell.provenance or cell.examples_seen is not None}
    known = sorted(filter(None, ended.values()), key=lambda found: found["started_at"])
    if not known:
        return {} if ended else _submitted(store)
    found = {name: _listed(one.get(name) for one in known) for one in known for name in one}
    code = {name: value for name, value in known[-1].items() if name in OF_THE_CODE}
    if also := _other_revisions(known, unrecorded=len(ended) - len(known)):
        code["also_ran"] = also
    rest = {name: value for name, value in found.items() if name not in OF_THE_CODE}
    return code | rest | {"started_at": known[0]["started_at"]}


def _other_revisions(known: list[Json], unrecorded: int) -> str:
    """How many cells ran at each commit but that of the last of the `known`."""
    others = Counter(revision(one) for one in known if revision(one) != revision(known[-1]))
    others["a commit that was not recorded"] = unrecorded
    return ", ".join(f"{counted(count, 'cell')} at {name}" for name, count in others.items() if count)


def revision(found: Json) -> str:
    """The commit in a few words."""
    if not found.get("git_commit"):
        return "no commit"
    return found["git_commit"][:SHORT_COMMIT] + (" with uncommitted changes" if found.get("git_dirty") else "")


def _submitted(store: Store) -> Json:
    if not (noted := read_json(store.provenance_file)):
        return {}
    plan = store.plan()
    return {**noted["code"].get(plan.entries[plan.cells[0]].source, {}), **noted["versions"]}


def _listed(values: Iterable[object]) -> object:
    distinct = [value for value in dict.fromkeys(values) if value is not None]
    if len(distinct) < 2:
        return next(iter(distinct), None)
    parts = list(dict.fromkeys(part for value in distinct for part in str(value).split(", ")))
    return ", ".join(parts[:MOST_LISTED]) + (f" and {len(parts) - MOST_LISTED} more" if parts[MOST_LISTED:] else "")


def _is_pickled(store: Store, entry: Entry) -> bool:
    return (entry.settings.task or "").startswith(f"{store.saved_tasks}/")


def _code(store: Store, entry: Entry, caller: Path | None = None) -> Json:
    """The repository is that of the task or script; for one that is installed, that of the working directory.

    A pickled function came from the `caller`, or from a notebook, whose code git cannot vouch for.
    """
    main: Path | None = source.locate(entry.settings, entry.import_path).path.resolve()
    files = {path for path in source.code_files(entry.settings, entry.import_path) if not source.is_library_file(path)}
    if _is_pickled(store, entry):
        main = caller
        files = {path for path in files if not path.is_relative_to(store.saved_tasks.resolve())}
    is_own = main is not None and main.is_file() and not source.is_library_file(main)
    found = git.state(main.parent, files | {main}) if main and is_own else git.state(Path.cwd(), files)
    if _is_pickled(store, entry) and not is_own:
        found["git_dirty"] = found["git_dirty"] or None
    return found | {"code_hash": entry.source}


@functools.cache
def versions() -> Json:
    found = {"sweepgrad": VERSION, "python": platform.python_version()}
    for name in LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[name] = importlib.metadata.version(name)
    return found


def _machine() -> Json:
    cpu = re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    array, index, job = (os.environ.get(f"SLURM_{name}_ID") for name in ("ARRAY_JOB", "ARRAY_TASK", "JOB"))
    return {
        "host": socket.gethostname(),
        "cpu": cpu[1] if cpu else platform.machine(),
        "gpus": None,
        "slurm_job": f"{array}_{index}" if array and index else job,
    }
