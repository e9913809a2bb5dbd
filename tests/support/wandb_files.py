"""Reads offline runs back from their .wandb files, with no help from sweepgrad."""

import json
import struct
from dataclasses import dataclass, field

from wandb.proto.wandb_internal_pb2 import Record

BLOCK, FILE_HEADER, CHUNK_HEADER = 32768, 7, 7
WHOLE, LAST = 1, 4


@dataclass
class Run:
    """A run, from a file or as the loopback server has it."""

    id: str = ""
    name: str = ""
    group: str = ""
    project: str = ""
    tags: list = field(default_factory=list)
    notes: str = ""
    host: str = ""
    commit: str = ""
    config: dict = field(default_factory=dict)
    summary: dict = field(default_factory=dict)
    history: list = field(default_factory=list)
    exit_code: int | None = None

    @property
    def steps(self):
        return [row["step"] for row in self.history]


def records(path):
    data, at, pieces = path.read_bytes(), FILE_HEADER, b""
    while at + CHUNK_HEADER <= len(data):
        if (left := BLOCK - at % BLOCK) < CHUNK_HEADER:
            at += left
            continue
        _, length, kind = struct.unpack_from("<IHB", data, at)
        at += CHUNK_HEADER + length
        pieces += data[at - length : at]
        if kind in (WHOLE, LAST):
            yield Record.FromString(pieces)
            pieces = b""


def _values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def read_run(path):
    run = Run()
    for record in records(path):
        if record.HasField("run"):
            run.id, run.name = record.run.run_id, record.run.display_name
            run.group, run.project = record.run.run_group, record.run.project
            run.tags, run.notes = list(record.run.tags), record.run.notes
            run.host, run.commit = record.run.host, record.run.git.commit
        if record.HasField("history"):
            run.history.append(_values(record.history.item))
        if record.HasField("exit"):
            run.exit_code = record.exit.exit_code
        run.config |= _values([*record.run.config.update, *record.config.update])
        run.summary |= _values(record.summary.update)
    return run


def by_cell(runs):
    found = {run.config["cell"]: run for run in runs}
    assert len(found) == len(runs), "a cell has two runs"
    return found


def offline_runs(folder):
    return by_cell([read_run(path) for path in folder.glob("wandb/offline-run-*/*.wandb")])
