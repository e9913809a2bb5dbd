"""All that a run has written so far: list it, put a copy aside, and give that copy to another run.

These work on the run's trees as they lie on disk, so they cannot be called from inside its view.
"""

import contextlib
import errno
import mmap
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from stat import S_ISDIR, S_ISLNK, S_ISREG

from sweepgrad.folder.files import delete
from sweepgrad.sandbox.files.copies import MOST_OF_THE_DISK
from sweepgrad.sandbox.files.view import name_of_the_mark

MARKS = "deleted"
COPIES = 2  # the one that is put aside, and that of the run that takes it up
TAIL = 256  # bytes. If a file's former last ones are still in their place, it was appended to.


@dataclass(frozen=True)
class Version:
    size: int
    modified: int
    inode: int
    tail: bytes


@dataclass(frozen=True)
class Change:
    path: str  # as the script knows it
    size: int
    modified: int
    appended: bool


class WrittenFiles:
    def __init__(self, trees: Mapping[str, str], marks: Path, temporary: Sequence[str]) -> None:
        """As for a View. `temporary` are those of the `trees`' folders that are each node's own."""
        self.trees = {os.path.realpath(root).rstrip("/"): tree for root, tree in trees.items()}
        self.marks, self.temporary = marks, set(temporary) - {os.getcwd()}
        self._versions: dict[str, Version] = {}
        self._on_disk: dict[str, str] = {}

    def changes(self) -> list[Change]:
        """Since the last call."""
        found = []
        for root, tree in self.trees.items():
            for name, status in _walk(tree):
                path, before = root + name, self._versions.get(root + name)
                stamp = status.st_size, status.st_mtime_ns, status.st_ino
                if S_ISDIR(status.st_mode) or (before and (before.size, before.modified, before.inode) == stamp):
                    continue
                with contextlib.suppress(OSError):  # It has just been moved.
                    grew = before and before.inode == status.st_ino and 0 < before.size < status.st_size
                    appended = bool(before and grew and _tail(tree + name, before.size) == before.tail)
                    self._versions[path] = Version(*stamp, _tail(tree + name, status.st_size))
                    self._on_disk[path] = tree + name
                    if not self._is_as_the_user_has_it(path, status):
                        found.append(Change(path, status.st_size, status.st_mtime_ns, appended))
        return found

    def first_within(self, path: str, samples: Sequence[bytes]) -> int | None:
        """The place of the first of these that the file holds."""
        if os.path.islink(self._on_disk[path]):
            return None
        with (
            contextlib.suppress(OSError, ValueError),  # It is gone, or empty.
            open(self._on_disk[path], "rb") as file,
            mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content,
        ):
            return next((place for place, sample in enumerate(samples) if content.find(sample) >= 0), None)
        return None

    def put_aside(self, folder: Path, node: int) -> None:
        """Node 0 copies what the nodes share too."""
        for root, tree, kept in self._kept_in(folder, node):
            delete(kept)
            own = (status for name, status in _walk(tree) if not self._is_as_the_user_has_it(f"{root}{name}", status))
            size = sum(status.st_size for status in own)
            if COPIES * size > MOST_OF_THE_DISK * shutil.disk_usage(folder.parent).free:
                raise OSError(errno.ENOSPC, f"the disk has no room for {COPIES} copies of {size / 2**30:.1f} GiB")
            self._copy(tree, str(kept), root)

    def take_up(self, folder: Path, node: int) -> None:
        """Before a run starts."""
        for _, tree, kept in self._kept_in(folder, node):
            self._copy(str(kept), tree, None)

    def as_kept(self, folder: Path) -> dict[str, str]:
        """The trees and the marks of a copy that was put aside there, by their roots. The marks' root is MARKS."""
        return {MARKS if root is None else root or "/": str(kept) for root, _, kept in self._kept_in(folder, 0)}

    def hide(self, path: str) -> None:
        """As if the run had deleted this file or folder of the user's. It has changed something beside it."""
        self.marks.mkdir(parents=True, exist_ok=True)
        (self.marks / name_of_the_mark(path)).write_bytes(os.fsencode(path) + b"\n")

    def _kept_in(self, folder: Path, node: int) -> Iterator[tuple[str | None, str, Path]]:
        for number, (root, tree) in enumerate(self.trees.items()):
            if node == 0 or root in self.temporary:
                yield root, tree, folder / f"node{node}-{number}"
        if node == 0:
            yield None, str(self.marks), folder / MARKS

    def _copy(self, source: str, target: str, root: str | None) -> None:
        """With the times, by which a script may pick the newest checkpoint."""
        if not os.path.isdir(source):
            return
        os.makedirs(target, 0o700, exist_ok=True)
        folders = [""]
        for name, status in _walk(source):
            if S_ISDIR(status.st_mode):
                os.makedirs(target + name, exist_ok=True)
                folders.append(name)
            elif root is None or not self._is_as_the_user_has_it(root + name, status):
                with contextlib.suppress(FileNotFoundError):  # A DataLoader's workers make and delete some.
                    shutil.copy2(source + name, target + name, follow_symlinks=False)
        for name in reversed(folders):
            with contextlib.suppress(FileNotFoundError):
                shutil.copystat(source + name, target + name)

    def _is_as_the_user_has_it(self, path: str, status: os.stat_result) -> bool:
        """A data set that is opened for writing is copied, though it is only read."""
        try:
            own = os.lstat(path)
        except OSError:
            return False
        is_alike = (own.st_size, own.st_mtime_ns) == (status.st_size, status.st_mtime_ns)
        return is_alike and not any((self.marks / name_of_the_mark(str(up))).exists() for up in Path(path, "x").parents)


def _walk(tree: str, name: str = "") -> Iterator[tuple[str, os.stat_result]]:
    """Its files, links and folders, without bytecode. Each name begins with a slash, and follows its folder's."""
    with contextlib.suppress(FileNotFoundError, NotADirectoryError, PermissionError):
        for own in sorted(set(os.listdir(tree + name)) - {"__pycache__"}):
            try:
                status = os.lstat(f"{tree}{name}/{own}")
            except FileNotFoundError:
                continue
            if S_ISREG(status.st_mode) or S_ISLNK(status.st_mode) or S_ISDIR(status.st_mode):
                yield f"{name}/{own}", status
            if S_ISDIR(status.st_mode):
                yield from _walk(tree, f"{name}/{own}")


def _tail(on_disk: str, size: int) -> bytes:
    if os.path.islink(on_disk):
        return b""
    with open(on_disk, "rb") as file:
        file.seek(max(0, size - TAIL))
        return file.read(min(size, TAIL))
