"""Copy a file of the user's for a run that opens it for writing.

np.memmap, h5py and sqlite open a file for writing even to read it. So the copy of a large file that a run has left
unchanged is kept as a spare, and serves the next run.
"""

import contextlib
import errno
import fcntl
import filecmp
import hashlib
import os
import shutil
import time
import uuid
from pathlib import Path
from stat import S_IMODE

import psutil

from sweepgrad.folder.files import Json
from sweepgrad.folder.round import Journal
from sweepgrad.folder.store import locked

LARGE = 2**20  # bytes. A smaller file is copied in less time than it takes to keep track of it.
MOST_OF_THE_DISK = 0.5  # of its free space, so that an audit never takes the room for a real checkpoint
AT_ONCE = 2**26
FICLONE = 0x40049409


class Refused(OSError):
    """A change that cannot be made in a view. `strerror` says why, and the result names it."""


class Copies:
    def __init__(self, spares: Path, journal: Journal) -> None:
        self.spares, self.journal = spares, journal
        self._noted = time.monotonic()

    def make(self, original: str, copy: str, keep: bool) -> None:
        """Without `keep`, the copy is empty."""
        status = os.stat(original)
        if not keep or status.st_size < LARGE or not self.spares.is_dir():  # Another job may have ended and deleted it.
            return self._copy(original, copy, keep)
        spare = self.spares / _name_of_the_spare(original, status)
        with locked(spare.with_suffix(".lock")):  # Or each rank would make one.
            if os.path.lexists(copy):
                return
            try:
                os.rename(spare, copy)
            except OSError:
                self._copy(original, copy, keep)
            self.journal.note("copy", original=original, copy=copy, spare=str(spare), state=_state(copy))

    def _copy(self, original: str, copy: str, keep: bool) -> None:
        """No rank sees half a copy, and of two that copy at once the first one wins."""
        draft = f"{os.path.dirname(copy)}/.copy-{uuid.uuid4().hex}"
        status = os.stat(original)
        try:
            with open(draft, "wb") as file:
                if keep and not _clone(original, file.fileno()):
                    _require_room(original, status.st_size, draft)
                    self._fill(file.fileno(), original)
            os.chmod(draft, S_IMODE(status.st_mode))
            os.utime(draft, ns=(status.st_atime_ns, status.st_mtime_ns))
            try:
                os.link(draft, copy)
            except FileExistsError:
                pass
            except OSError:  # a file system without hard links
                if not os.path.lexists(copy):
                    os.rename(draft, copy)
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(draft)

    def _fill(self, descriptor: int, original: str) -> None:
        with open(original, "rb") as file:
            while os.sendfile(descriptor, file.fileno(), None, AT_ONCE):
                if time.monotonic() - self._noted > 1:  # The rank stands still meanwhile, and must not pass for hung.
                    self._noted = time.monotonic()
                    self.journal.note("copying")


def keep_spare(note: Json) -> None:
    """Once the run has ended. `note` is the journal's."""
    copy, original = note["copy"], note["original"]
    with contextlib.suppress(OSError):
        # A write through mmap changes a file's times, except on a disk in memory.
        if _state(copy) == note["state"] and (not _is_in_memory(copy) or filecmp.cmp(original, copy, shallow=False)):
            try:
                os.rename(copy, note["spare"])
            except OSError:  # The spares lie on another disk.
                os.unlink(copy)


def _clone(original: str, descriptor: int) -> bool:
    """XFS and Btrfs can share the blocks, which takes no time and no room."""
    with open(original, "rb") as file, contextlib.suppress(OSError):
        fcntl.ioctl(descriptor, FICLONE, file.fileno())
        return True
    return False


def _require_room(original: str, size: int, draft: str) -> None:
    if size > MOST_OF_THE_DISK * shutil.disk_usage(draft).free:
        why = f"the disk has no room to copy its {size / 2**30:.1f} GiB; if it is only read, open it with mode 'r'"
        raise Refused(errno.ENOSPC, why, original)


def _name_of_the_spare(original: str, status: os.stat_result) -> str:
    return hashlib.sha256(repr([original, status.st_size, status.st_mtime_ns, status.st_ctime_ns]).encode()).hexdigest()


def _state(copy: str) -> list[int]:
    with open(copy, "rb") as file:  # On NFS, only this shows what another node has written.
        status = os.fstat(file.fileno())
    return [status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def _is_in_memory(path: str) -> bool:
    disks = [disk for disk in psutil.disk_partitions(all=True) if Path(path).is_relative_to(disk.mountpoint)]
    return max(disks, key=lambda disk: len(disk.mountpoint)).fstype == "tmpfs"
