"""Carry what ranks print into their cells' logs, without its secrets."""

import contextlib
import os
from pathlib import Path

from sweepgrad.folder.files import open_fresh
from sweepgrad.folder.hiding import RoundSecrets
from sweepgrad.folder.round import NEXT_LOG

LONGEST_LINE = 2**20  # bytes. A longer one is passed on without waiting for its end.


class Output:
    def __init__(self, secrets: RoundSecrets) -> None:
        self.secrets = secrets
        self._offsets: dict[Path, int] = {}  # by a rank's file
        self._logs: dict[Path, str] = {}  # likewise: the log that it is writing to

    def pass_on(self, last: bool = False) -> None:
        """Only whole lines until the `last` call, so that no secret is cut in two."""
        for source in self.secrets.round.path.glob("output-*"):
            with contextlib.suppress(OSError):  # A full disk must not end the cell as well.
                first, *later = self._read(source, last).split(NEXT_LOG)
                self._append(self._logs.get(source) or self._latest_log(source), first)
                for part in later:
                    log, _, text = part.partition(b"\0")
                    self._logs[source] = os.fsdecode(log)
                    self._append(self._logs[source], text)

    def _latest_log(self, source: Path) -> str | None:
        """For a file that was emptied before its first line was read."""
        return self.secrets.round.read("pulse").get(int(source.name.removeprefix("output-")), {}).get("log")

    def _read(self, source: Path, last: bool) -> bytes:
        with open_fresh(source) as file:
            offset = self._offsets.get(source, 0)
            offset = offset if offset <= os.fstat(file.fileno()).st_size else 0  # A task's `> /dev/stdout` empties it.
            file.seek(offset)
            new = file.read()
        if not last and len(new) < LONGEST_LINE:
            new = new[: max(map(new.rfind, (b"\n", b"\r"))) + 1]
        self._offsets[source] = offset + len(new)
        return new

    def _append(self, log: str | None, printed: bytes) -> None:
        if log and printed:
            text = self.secrets.now().hide(printed.decode(errors="surrogateescape"))
            with open(log, "ab") as file:
                file.write(text.encode(errors="surrogateescape"))
