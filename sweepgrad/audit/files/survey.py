"""Notice what gets past the view, by comparing the real files before and after a run."""

import contextlib
import itertools
import os
import time
from collections import deque
from collections.abc import Collection

import psutil

from sweepgrad.audit.files.shared import Shared
from sweepgrad.audit.files.view import real
from sweepgrad.folder import store

MOST_FILES = 5000
LARGEST_FOLDER = 1000  # A larger one is a data set, and would use up MOST_FILES by itself.
MOST_SECONDS = 2.0  # for a slow network disk
MOST_NAMED = 5
Stamp = tuple[int, int, int] | None


class Survey:
    """Covers the working directory and the paths among the script's arguments, from the top down."""

    def __init__(self, workdir: str, command: list[str], shared: Shared) -> None:
        self.workdir, self.shared = workdir, shared
        named = (os.path.expanduser(word.rpartition("=")[2]) for word in command if "/" in word and "\0" not in word)
        self.roots = [workdir, *(set(map(os.path.realpath, named)) - {"/", shared.temporary})]
        self.before, self.left_out = self._scan(())

    def warning(self) -> str | None:
        changed = {path for path, stamp in self.before.items() if _stamp(path) != stamp}
        changed |= self._scan(self.left_out)[0].keys() - self.before.keys()
        if not changed or not (changed := changed - _open_in_older_programs()):
            return None
        names = sorted(path.removeprefix(self.workdir + "/") for path in changed)
        more = f" and {len(names) - MOST_NAMED} more" if len(names) > MOST_NAMED else ""
        return (
            f"Your own files were written or deleted while the script ran: {', '.join(names[:MOST_NAMED])}{more}. "
            "sweepgrad cannot redirect what a subprocess or native code writes, so later runs saw these changes too. "
            "If the script made them, audit it in a copy of your folder."
        )

    def _scan(self, skipped: Collection[str]) -> tuple[dict[str, Stamp], set[str]]:
        """Each file's stamp, and the folders that were not read."""
        files: dict[str, Stamp] = {}
        todo, seen, left_out = deque(self.roots), set(skipped), set()
        deadline = time.monotonic() + MOST_SECONDS
        while todo and len(files) + len(seen) - len(skipped) < MOST_FILES and time.monotonic() < deadline:
            folder = todo.popleft()
            if folder in seen or self._is_shared(folder):
                continue
            seen.add(folder)
            try:
                with real.scandir(folder) as found:
                    entries = {entry.name: entry for entry in itertools.islice(found, LARGEST_FOLDER)}
            except OSError:
                files |= {folder: stamp} if (stamp := _stamp(folder)) else {}  # An argument may name a file.
                continue
            if len(entries) == LARGEST_FOLDER:
                left_out.add(folder)
                continue
            of_a_sweep = store.written_by_a_sweep(folder, entries)
            for name, entry in entries.items():
                if name.startswith((".", "__pycache__")) or name in of_a_sweep or (of_a_sweep and name == "wandb"):
                    continue
                if entry.is_dir(follow_symlinks=False):
                    todo.append(entry.path)
                elif not self._is_shared(entry.path):
                    files[entry.path] = _stamp(entry.path)
        return files, left_out | (set(todo) - seen)

    def _is_shared(self, path: str) -> bool:
        return path.startswith(self.shared.prefixes) or self.shared.begins_at(path, *os.path.split(path))


def _stamp(path: str) -> Stamp:
    try:
        status = real.lstat(path)
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


def _open_in_older_programs() -> set[str]:
    """Such as the file that sweepgrad's own output goes to, or the log of a training run that is under way."""
    started, paths = psutil.Process().create_time(), set()
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            if process.create_time() < started:
                paths |= {file.path for file in process.open_files() if file.mode != "r"}
    return paths
