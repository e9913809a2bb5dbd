"""Change files in a view. A file of the user's is copied before it is changed, and hidden instead of being deleted."""

import contextlib
import errno
import os
import shutil
import uuid
from collections.abc import Iterator
from stat import S_IMODE, S_ISCHR, S_ISDIR, S_ISLNK, S_ISREG

from sweepgrad.sandbox.files import listing
from sweepgrad.sandbox.files.copies import Copies, Refused
from sweepgrad.sandbox.files.view import Place, View, mode_of
from sweepgrad.sandbox.kernel.libc import failure

KERNEL_SETTINGS = ("/sys/", "/proc/sys/")


class Changes:
    def __init__(self, view: View, copies: Copies) -> None:
        self.view, self.copies = view, copies

    def to_write(self, place: Place, keep: bool = True) -> str:
        """The path on disk at which `place` may be made or written. Without `keep`, it is about to be emptied."""
        if S_ISCHR(place.mode):  # such as /dev/null or a GPU
            return place.on_disk
        return self.to_change(place, keep)

    def to_change(self, place: Place, keep: bool = True) -> str:
        """Likewise, but never the user's device: this is also for a change of its owner or its name."""
        if place.path.startswith(KERNEL_SETTINGS):
            raise Refused(errno.EACCES, "it is a setting of the machine", place.path)
        if not place.copy or place.copied:
            return place.on_disk
        if place.mode and not (S_ISREG(place.mode) or S_ISDIR(place.mode) or S_ISLNK(place.mode)):
            raise Refused(errno.EACCES, "a pipe, a socket or a device cannot be copied", place.path)
        self._copy_folder(place.path if S_ISDIR(place.mode) else os.path.dirname(place.path))
        if S_ISLNK(place.mode):
            with _unnoticed(place.copy), contextlib.suppress(FileExistsError):
                os.symlink(os.readlink(place.path), place.copy)
        elif S_ISREG(place.mode):
            with _unnoticed(place.copy):
                self.copies.make(place.path, place.copy, keep)
        return place.copy

    def to_make(self, place: Place) -> str:
        """The path on disk for something new."""
        if place.mode:
            raise failure(errno.EEXIST)
        return self.to_change(place)

    def remove(self, place: Place, folder: bool) -> None:
        if place.copy:
            if not place.mode:
                raise failure(errno.ENOENT)
            self._require_replaceable(place, folder)
            self._require_movable(place)
            self._hide(place)
        if place.copied or not place.copy:
            (os.rmdir if folder else os.unlink)(place.on_disk)

    def rename(self, source: Place, target: Place) -> None:
        if not source.copy and not target.copy:
            return os.rename(source.path, target.path)
        if not (mode := mode_of(source.on_disk)):
            raise failure(errno.ENOENT)
        if source.path == target.path or (target.mode and _same_file(source, target)):
            return
        if target.path.startswith(source.path + "/"):
            raise failure(errno.EINVAL)
        if source.path.startswith(target.path + "/"):
            raise failure(errno.ENOTEMPTY)
        if target.mode:
            self._require_replaceable(target, S_ISDIR(mode))
        self._require_movable(source)
        old = self._copy_all(source)
        if target.copy:
            self._copy_folder(os.path.dirname(target.path))
            if S_ISDIR(mode):  # A file covers the user's by itself, with no moment in which neither is there.
                self._hide(target)
        self._hide(source)
        move(old, target.copy or target.path)

    def _copy_all(self, place: Place) -> str:
        """As `to_change`, but with all that a folder holds."""
        on_disk = self.to_change(place)
        if S_ISDIR(place.mode) and place.has_original:
            for name in listing.entries(self.view, place):
                self._copy_all(self.view.find(f"{place.path}/{name}", follow=False))
        return on_disk

    def _require_replaceable(self, place: Place, by_a_folder: bool) -> None:
        if S_ISDIR(place.mode) != by_a_folder:
            raise failure(errno.ENOTDIR if by_a_folder else errno.EISDIR)
        if by_a_folder and listing.entries(self.view, place):
            raise failure(errno.ENOTEMPTY)

    def _require_movable(self, place: Place) -> None:
        if any(f"{root}/".startswith(f"{place.path}/") for root in self.view.trees):
            raise Refused(errno.EBUSY, "it holds the working directory or the temporary one", place.path)

    def _hide(self, place: Place) -> None:
        if place.has_original:
            self._copy_folder(os.path.dirname(place.path))
            os.makedirs(self.view.marks, exist_ok=True)
            os.utime(os.path.dirname(place.copy))
            with open(self.view.mark_of(place.path), "wb") as mark:
                mark.write(os.fsencode(place.path) + b"\n")

    def _copy_folder(self, path: str) -> None:
        """The folder alone, with those above it."""
        if mode_of(copy := self.view.copy_of(path)):
            return
        if copy in self.view.trees.values():
            os.makedirs(os.path.dirname(copy), exist_ok=True)
        else:
            self._copy_folder(os.path.dirname(path))
        status = os.stat(path)
        above = contextlib.nullcontext() if copy in self.view.trees.values() else _unnoticed(copy)
        with above, contextlib.suppress(FileExistsError):  # Another rank was first.
            os.mkdir(copy, S_IMODE(status.st_mode) | 0o700)
            os.utime(copy, ns=(status.st_atime_ns, status.st_mtime_ns))


@contextlib.contextmanager
def _unnoticed(copy: str) -> Iterator[None]:
    """To make a copy is no change to its folder, by whose time a script may pick the newest checkpoint."""
    status = os.stat(folder := os.path.dirname(copy))
    yield
    os.utime(folder, ns=(status.st_atime_ns, status.st_mtime_ns))


def move(old: str, new: str) -> None:
    """As os.rename, also from one disk to another."""
    try:
        os.rename(old, new)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        draft = f"{new}.{uuid.uuid4().hex[:8]}"
        shutil.move(old, draft)
        os.rename(draft, new)


def _same_file(one: Place, other: Place) -> bool:
    return os.path.samestat(os.lstat(one.on_disk), os.lstat(other.on_disk))
