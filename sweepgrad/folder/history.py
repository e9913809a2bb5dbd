"""history.jsonl: a row for each update of a cell. All who read or write one do it through this module."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from sweepgrad.folder.files import Json, finite, open_fresh, tail, write_text

RENAMED = "logged/"  # stands before a name that a script logs, if sweepgrad has a figure of that name
CHUNK_BYTES = 2**18  # read at a time, so that memory does not grow with the number of steps


def line(row: Json) -> str:
    return json.dumps(finite(row)) + "\n"


def write(path: Path, rows: Iterable[Json], durable: bool = True) -> None:
    write_text(path, "".join(map(line, rows)), durable)


def last_row(path: Path) -> Json:
    """Empty if there is none."""
    rows = _parse([line.encode() for line in tail(path, 2).splitlines()])
    return next((row for row in reversed(rows) if isinstance(row, dict)), {})


def column(path: Path, name: str) -> list[float | None]:
    """One column's numbers, without their steps. This is many times faster than parsing the rows."""
    pattern = re.compile(re.escape(json.dumps(name).encode()) + rb": ?(null|NaN|-?\d+(?:\.\d+)?(?:e[-+]?\d+)?)")
    texts: list[bytes] = []
    with open_fresh(path) as file:
        while chunk := file.read(CHUNK_BYTES) + file.readline():
            texts += pattern.findall(chunk)
    return [None if text in (b"null", b"NaN") else float(text) for text in texts]


def _loads(text: bytes) -> Any:
    return json.loads(text, parse_constant=lambda _: None)


class History:
    """Reads a history that may be missing or still growing. Each call of `rows` gives the steps that are new.

    A resumed cell replaces its file with a shorter one, and still no step is given twice. A line that a kill or a full
    disk has torn costs only itself.
    """

    def __init__(self, path: Path, first_step: int = 0, loads: Callable[[bytes], Any] = _loads) -> None:
        self.path, self.next_step, self._loads = path, first_step, loads
        self.replaced = False  # If so, some of the rows given may since have been computed again.
        self._offset, self._last_line = 0, b""

    def rows(self) -> Iterator[Json]:
        while lines := self._lines():
            for row in _parse(lines, self._loads):
                if isinstance(row, dict) and isinstance(row.get("step"), int) and row["step"] >= self.next_step:
                    self.next_step = row["step"] + 1
                    yield row

    def _lines(self) -> list[bytes]:
        try:
            with open_fresh(self.path) as file:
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


def _parse(lines: list[bytes], loads: Callable[[bytes], Any] = _loads) -> list[object]:
    """One call of the parser for all lines is much faster than one for each. A torn line is found by halving."""
    try:
        return list(loads(b"[" + b",".join(lines) + b"]"))
    except ValueError:
        half = len(lines) // 2
        return _parse(lines[:half], loads) + _parse(lines[half:], loads) if half else []
