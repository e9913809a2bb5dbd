"""Start a plain run again from the checkpoint that it wrote before it was interrupted."""

import contextlib
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from sweepgrad.audit.live.meter import Meter
from sweepgrad.folder import readings
from sweepgrad.folder.files import Json
from sweepgrad.folder.store import CellFolder
from sweepgrad.measure.patching import wrap
from sweepgrad.spec import inputs
from sweepgrad.spec.resuming import ResumeWords

FILE_CLOCK_S = 0.02  # A file's time may lag this far behind the clock.


class GoingOn:
    def __init__(self, folder: CellFolder, attempt: int, words: str, meter: Meter) -> None:
        """Call it in the folder that the script runs in."""
        self.meter, self.words = meter, ResumeWords.read(words)
        self.spans = readings.spans(folder, attempt)
        self.saves = readings.saves(folder, attempt)
        self._read: set[str] | None = set()  # until the first backward
        wrap(torch, "save", self._save)

    def arguments(self) -> list[str]:
        """None are added unless an earlier try has left a checkpoint. A file of any other time is another run's."""
        paths = self.words.paths(os.getcwd())
        if not (any(map(self._is_its_own, paths)) if paths else self.saves):
            return []
        os.environ.update(self.words.variables)
        inputs.on_reading(lambda path: None if self._read is None else self._read.add(path))
        self.meter.before_the_first_backward = self._count_on
        return self.words.arguments

    def _is_its_own(self, path: str) -> bool:
        return any(self._written_at(one) for one in (Path(path), *Path(path).rglob("*")))

    def _written_at(self, path: Path) -> float | None:
        """None for what is no file, or was not written in an earlier try."""
        with contextlib.suppress(OSError):
            at = path.stat().st_mtime
            if path.is_file() and any(began <= at <= ended for began, ended in self.spans):
                return at
        return None

    def _save(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        began = time.time()
        result = original(*args, **kwargs)
        self.meter.book.note(saved=began)
        self.meter.book.flush()
        return result

    def _count_on(self) -> None:
        """From the update at which the newest file that the script has read was saved. It may have read none."""
        read, self._read = self._read or set(), None
        newest = max(filter(None, (self._written_at(Path(path)) for path in read)), default=0.0)
        earlier: list[Json] = [save for save in self.saves if save["saved"] <= newest + FILE_CLOCK_S]
        step, seen = (earlier[-1]["step"], earlier[-1]["seen"]) if earlier else (0, 0)
        self.meter.go_on_from(step, seen)
        self.meter.book.note(resumed=True)
