"""Note the files that a run's result rests on: those that it opened, listed, found, or looked for in vain."""

import importlib.machinery
import importlib.metadata
import os
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from sweepgrad.folder.round import Journal
from sweepgrad.measure.patching import wrap
from sweepgrad.sandbox.files import libraries
from sweepgrad.spec import inputs

MOST_FOUND = 10_000  # A run that asks after more files than this walks a data set, whose listings are noted.
NO_INPUTS = ("/.git/", "/__pycache__/")


class Reads:
    def __init__(self, journal: Journal) -> None:
        self.journal, self.workdir = journal, os.getcwd()
        self._not_the_users = (*libraries.FOLDERS, f"{Path(__file__).parents[2]}/")
        self._temporary = (f"{os.path.realpath(tempfile.gettempdir())}/", "/tmp/", "/dev/shm/")
        self._opened: set[str] = set()
        self._asked_after: set[str] = set()
        self._hashed = self._found = 0

    def opened(self, path: str, asked: str | None = None) -> None:
        """`asked` is the name that the run used, which counts since a link in it may later lead elsewhere."""
        if (name := asked or path) in self._opened:
            return
        self._opened.add(name)
        if (source := libraries.source_of(path)) != path:
            path = name = source
        if path.startswith(libraries.FOLDERS):
            self.journal.note("library", path=path)  # There are thousands, which the supervisor stamps once.
        elif self._counts(path):
            if name != path and not (self._counts(name) and os.path.realpath(name) == path):
                name = path
            self._hashed += 1
            if stamp := inputs.stamp(path, hashed=self._hashed <= inputs.MOST_HASHED):
                self.journal.note("read", path=name, stamp=stamp)

    def found(self, path: str) -> None:
        """It asked whether the file is there, for its size, or where the link leads."""
        if self._found < MOST_FOUND and self._is_new(path) and not f"{self.workdir}/".startswith(f"{path}/"):
            self._found += 1
            self.journal.note("looked", path=path, stamp=inputs.outline(path))

    def missed(self, path: str) -> None:
        if self._is_new(path) and not os.path.lexists(path):  # It may be one that the run has deleted.
            self.journal.note("looked", path=path, stamp=inputs.ABSENT)

    def listed(self, folder: str) -> None:
        """Each time, since the supervisor takes off the listings that were only made to import."""
        name = f"{folder.rstrip('/')}/"
        is_a_sweeps = folder != self.workdir and os.access(f"{name}sweep.json", os.F_OK)
        if self._counts(name) and name not in self._temporary and not is_a_sweeps and (stamp := inputs.stamp(name)):
            self.journal.note("listed", path=name, stamp=stamp)

    def watch_imports(self) -> None:
        """In the rank. Python lists each folder that it imports from, and a new file there changes no result."""

        def noting(attribute: str, original: Callable[[Any], Any], finder: Any) -> Any:
            if not (folder := os.path.abspath(getattr(finder, attribute))).startswith(libraries.FOLDERS):
                self.journal.note("listed to import", path=f"{os.path.realpath(folder)}/")
            return original(finder)

        wrap(importlib.machinery.FileFinder, "_fill_cache", partial(noting, "path"))
        wrap(importlib.metadata.FastPath, "children", partial(noting, "root"))  # type: ignore[attr-defined]

    def _is_new(self, path: str) -> bool:
        if path in self._asked_after:
            return False
        self._asked_after.add(path)
        is_in_a_cache = "/." in path.removeprefix(self.workdir) and not path.startswith(f"{self.workdir}/")
        return self._counts(path) and (inputs.may_hold_settings(path) or not is_in_a_cache)

    def _counts(self, path: str) -> bool:
        as_a_folder = f"{path}/"
        if as_a_folder.startswith(self._not_the_users) or any(part in as_a_folder for part in NO_INPUTS):
            return False
        return inputs.is_the_users(path)
