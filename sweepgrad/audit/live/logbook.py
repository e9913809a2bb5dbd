"""One rank's file of readings. folder/readings.py says what its lines hold, and reads them."""

import json
import os
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from sweepgrad.audit.live.loggers import Loggers
from sweepgrad.folder.files import Json, write_json
from sweepgrad.folder.round import Heartbeat

FLUSH_S = 0.5  # A tensor is read only then, since to read one from a GPU waits for all that is queued there.


class Logbook:
    def __init__(self, file: Path, heartbeat: Heartbeat, steps: int, where: Callable[[], Json]) -> None:
        """`where` gives the `step`, and whatever else each line is to have."""
        file.parent.mkdir(parents=True, exist_ok=True)
        self.heartbeat, self.steps, self.where = heartbeat, steps, where
        self.loggers = Loggers(self.log, self._expect)
        self.on_log: Callable[[dict[str, float]], None] = lambda numbers: None
        self._file = os.open(file, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644)
        self._waiting: list[Json] = []
        self._lock, self._pid, self._flushed = threading.Lock(), os.getpid(), time.monotonic()
        self._has_logged = False

    def log(self, numbers: dict[str, float]) -> None:
        self.on_log(numbers)
        self.note(logged=numbers)
        self.flush()  # It may be the last before the run is killed.
        self.heartbeat.beat()
        if not self._has_logged:
            self._has_logged = True
            self._write_the_config()

    def note(self, **fields: Any) -> None:
        """A value may be a function, which is called when the line is written."""
        self._waiting.append(self.where() | fields)
        self.tick()

    def tick(self) -> None:
        if time.monotonic() - self._flushed > FLUSH_S:
            self.flush()
            self.heartbeat.beat()

    def flush(self) -> None:
        if os.getpid() != self._pid:
            return
        with self._lock:
            lines, self._waiting, self._flushed = [*self._waiting, self.where()], [], time.monotonic()
            text = "".join(json.dumps(line, default=lambda later: later()) + "\n" for line in lines)
            os.write(self._file, text.encode())
            os.close(os.dup(self._file))  # NFS shows other nodes what was written only once the file is closed.

    def close(self) -> None:
        self.flush()
        self._write_the_config()

    def _expect(self, total: int) -> None:
        if total > 0 and (steps := min(total, self.steps)) != self.heartbeat.state["steps"]:
            self.heartbeat.announce(steps=steps)

    def _write_the_config(self) -> None:
        """It may hold secrets, so the supervisor carries it to the cell's folder."""
        if config := self.loggers.config():
            write_json(self.heartbeat.round.file("config", self.heartbeat.rank), config, durable=False, private=True)
