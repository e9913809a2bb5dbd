"""What a folder holds in a view: the run's own files, and those of the user's that it has not deleted."""

import errno
import os
from collections.abc import Iterator
from stat import S_ISDIR, S_ISREG
from typing import Any, Self

from sweepgrad.audit.files.view import Place, View, failure, real
from sweepgrad.folder import store


def entries(view: View, folder: Place) -> dict[str, os.DirEntry[str]]:
    """By name. Whatever a sweep wrote is left out, so that a search for checkpoints finds no other run's."""
    if folder.copy and not S_ISDIR(folder.mode):
        raise failure(errno.ENOTDIR if folder.mode else errno.ENOENT)
    found = {}
    if not folder.deleted and (not folder.copied or real.access(folder.path + "/", os.F_OK)):
        found = _scan(folder.path)
        for name in store.written_by_a_sweep(folder.path, found):
            del found[name]
    if folder.copied:
        if marks := set(real.listdir(view.marks) if real.access(view.marks, os.F_OK) else ()):
            parent = folder.path.rstrip("/")
            found = {n: e for n, e in found.items() if os.path.basename(view.mark_of(f"{parent}/{n}")) not in marks}
        found |= _scan(folder.copy)
    return found


def _scan(on_disk: str) -> dict[str, os.DirEntry[str]]:
    with real.scandir(on_disk) as found:
        return {entry.name: entry for entry in found}


class Entry:
    """An os.DirEntry, under the path by which the script asked. Its links lead where they do in the view."""

    __slots__ = ("_entry", "_view", "name", "path")

    def __init__(self, view: View, entry: os.DirEntry[str], folder: Any) -> None:
        self._view, self._entry = view, entry
        self.name = os.fsencode(entry.name) if isinstance(folder, bytes) else entry.name
        self.path = self.name if isinstance(folder, int) else os.path.join(folder, self.name)

    def __fspath__(self) -> Any:
        return self.path

    def __repr__(self) -> str:
        return f"<DirEntry {self.name!r}>"

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self._view.name_of(self._entry.path), follow_symlinks=follow_symlinks)

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return S_ISDIR(self._target()) if follow_symlinks and self.is_symlink() else self._entry.is_dir(**_ITSELF)

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return S_ISREG(self._target()) if follow_symlinks and self.is_symlink() else self._entry.is_file(**_ITSELF)

    def is_symlink(self) -> bool:
        return self._entry.is_symlink()

    def is_junction(self) -> bool:
        return False

    def inode(self) -> int:
        return self._entry.inode()

    def _target(self) -> int:
        try:
            return self.stat().st_mode
        except FileNotFoundError:
            return 0


_ITSELF = {"follow_symlinks": False}


class Scan:
    """What os.scandir returns."""

    def __init__(self, found: Iterator[Entry]) -> None:
        self._found = found

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Entry:
        return next(self._found)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        self._found = iter(())
