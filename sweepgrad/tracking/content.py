"""What a cell's run holds: its history rows, config and summary."""

import json
import math
from collections.abc import Iterator
from pathlib import Path

from sweepgrad.folder.files import Json
from sweepgrad.folder.reader import MEASURED

JUDGED = ("verdict", "reason", "first_step", "grad_error", "tolerance", "precision_error")
CHUNK_BYTES = 2**18


class Tail:
    """Reads a history as it grows, and gives each step once, also when a resumed cell replaces the file."""

    def __init__(self, path: Path, first_step: int = 0) -> None:
        self.path, self.next_step = path, first_step
        self.replaced = False  # If so, some of the rows given may since have been computed again.
        self._offset, self._last_line = 0, b""

    def rows(self) -> Iterator[Json]:
        while lines := self._lines():
            for line in lines:
                try:
                    row = json.loads(line)
                except ValueError:  # A full disk tore it. The cell fails, and that must still be published.
                    continue
                if row["step"] >= self.next_step:
                    self.next_step = row["step"] + 1
                    yield row

    def _lines(self) -> list[bytes]:
        try:
            with open(self.path, "rb") as file:
                # An inode's number can be reused, so it is the last line read that tells whether the file is the same.
                file.seek(self._offset - len(self._last_line))
                if file.read(len(self._last_line)) != self._last_line:
                    self._offset, self._last_line, self.replaced = file.seek(0), b"", True
                lines = [line for line in file.readlines(CHUNK_BYTES) if line.endswith(b"\n")]
        except FileNotFoundError:
            return []
        if lines:
            self._offset, self._last_line = self._offset + sum(map(len, lines)), lines[-1]
        return lines


def point(row: Json, script: bool) -> Json:
    """A row as W&B can plot it. A task's null was not finite; a script's may just not have been seen."""
    numbers = {name: value for name, value in row.items() if name != "rank_grad_norms"}
    norms = row.get("rank_grad_norms") or []
    if norms and None not in norms:
        numbers |= {"rank_grad_norm/min": min(norms), "rank_grad_norm/max": max(norms)}
    numbers |= {f"rank_grad_norm/{rank}": norm for rank, norm in enumerate(norms)}
    return {
        name: math.nan if value is None else int(value) if isinstance(value, bool) else value
        for name, value in numbers.items()
        if not (value is None and script)
    }


def config(result: Json) -> Json:
    return result["config"] | {"cell": result["id"], "is_reference": result["reference"] == result["id"]}


def summary(result: Json) -> Json:
    """Always the same names, so that a retried cell's summary leaves nothing of its failure."""
    causes, error = result["causes"], result["error"] or {}
    root = causes[0] if causes else {}
    return {
        **{name: result[name] for name in (*JUDGED, *MEASURED, "command")},
        "cause": root.get("id"),
        "causes": ", ".join(cause["id"] for cause in causes) or None,
        "evidence": root.get("evidence"),
        "fix": root.get("fix"),
        "error": error.get("exception"),
        "error_rank": error.get("rank"),
        "error_log": error.get("log"),
        **{f"eval/{name}": value for name, value in result["metrics"].items()},
        **{f"vs_reference/{name}": value for name, value in result["metric_changes"].items()},
    }
