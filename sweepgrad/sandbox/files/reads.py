"""Note the files that a run's result rests on: those that it opened, listed, or looked for in vain."""

import os
import tempfile
from pathlib import Path

from sweepgrad.folder.round import Journal
from sweepgrad.sandbox.files import libraries
from sweepgrad.spec import inputs


class Reads:
    def __init__(self, journal: Journal) -> None:
        self.journal, self.workdir = journal, os.getcwd()
        self._ours = f"{Path(__file__).parents[2]}/"
        self._seen = {f"{os.path.realpath(tempfile.gettempdir())}/", "/dev/shm/"}  # What they hold always changes.
        self._hashed = 0

    def opened(self, path: str, asked: str | None = None) -> None:
        """`asked` is the name that the run used. It counts too, since a link may later lead elsewhere."""
        if (asked or path) in self._seen:
            return
        self._seen.add(asked or path)
        if path.endswith(".pyc") and "/__pycache__/" in path:
            path = asked = f"{path.rpartition('/__pycache__/')[0]}/{os.path.basename(path).partition('.')[0]}.py"
        if path.startswith(libraries.FOLDERS):
            if path.endswith(".py"):
                self.journal.note("module", path=path)  # There are thousands, which the supervisor stamps once.
        elif not path.startswith(self._ours) and inputs.is_the_users(path):
            self._hashed += 1
            name = asked if asked and inputs.is_the_users(asked) and os.path.realpath(asked) == path else path
            if stamp := inputs.stamp(path, hashed=self._hashed <= inputs.MOST_HASHED):
                self.journal.note("read", path=name, stamp=stamp)

    def missed(self, path: str) -> None:
        """Only what could be the script's own: libraries look for hundreds of files that never come."""
        is_near = path.startswith(f"{self.workdir}/") and "/__pycache__/" not in path
        if (is_near or inputs.may_hold_settings(path)) and self._is_new(path) and not os.path.lexists(path):
            self.journal.note("missed", path=path, stamp=inputs.ABSENT)

    def listed(self, folder: str) -> None:
        if self._is_new(name := f"{folder.rstrip('/')}/") and (stamp := inputs.stamp(name)):
            self.journal.note("listed", path=name, stamp=stamp)

    def _is_new(self, path: str) -> bool:
        if path in self._seen or path.startswith((*libraries.FOLDERS, self._ours)):
            return False
        self._seen.add(path)
        return inputs.is_the_users(path)
