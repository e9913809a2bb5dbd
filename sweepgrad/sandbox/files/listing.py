"""What a folder holds in a view: the run's own files, and those of the user's that it has not deleted."""

import bisect
import errno
import os
import struct
import zlib
from pathlib import Path
from stat import S_ISDIR

from sweepgrad.folder import store
from sweepgrad.sandbox.files.view import Place, View
from sweepgrad.sandbox.kernel.call import Call
from sweepgrad.sandbox.kernel.libc import failure

HEADER = struct.Struct("=QqHB")  # of struct linux_dirent64: the inode, the next position, the length and the type
UNKNOWN, FOLDER, FILE, LINK = 0, 4, 8, 10
# The positions that are given out here. Each holds while other entries come and go: the user's entries keep their
# places and so their order, and the run's follow by a hash of the name.
POSITIONS, FIRST_OF_THE_RUNS = range(2**40, 2**40 + 2**33), 2**32
HUGE = 2**18  # bytes of a folder itself, which is some 10,000 entries
MOST_KEPT = 64  # listings that are being read, as by a program that walks down a tree


def entries(view: View, folder: Place) -> dict[str, os.DirEntry[str]]:
    """By name. Whatever a sweep wrote is left out, so that a search for checkpoints finds no other run's."""
    if not S_ISDIR(folder.mode):
        raise failure(errno.ENOTDIR if folder.mode else errno.ENOENT)
    found = _scan(folder.path) if folder.has_original else {}
    for name in store.written_by_a_sweep(folder.path, found):
        del found[name]
    if folder.is_merged:
        parent = folder.path.rstrip("/")
        hidden, has_deleted = set(view.trees.values()), os.path.isdir(view.marks)
        for name in list(found):
            if (path := f"{parent}/{name}") in hidden or (has_deleted and os.access(view.mark_of(path), os.F_OK)):
                del found[name]
    return found | _scan(folder.copy) if folder.copied else found


def _scan(on_disk: str) -> dict[str, os.DirEntry[str]]:
    with os.scandir(on_disk) as found:
        return {entry.name: entry for entry in found}


class Listings:
    """Answers getdents64 for a folder that the kernel would list otherwise than the view does."""

    def __init__(self, view: View) -> None:
        self.view = view
        self._kept: dict[str, list[tuple[int, bytes]]] = {}  # by folder: each entry's position and record, in order

    def serve(self, call: Call, folder: Place) -> None:
        if not folder.is_merged and not os.access(f"{folder.path}/sweep.json", os.F_OK):
            return
        descriptor, address, room = call.integer(0), call.arguments[1], call.integer(2)
        position = _position(call.thread, descriptor)
        if position and position not in POSITIONS:  # The kernel began this listing, before the run changed the folder.
            return
        if not position and (added := self._only_added(folder)) is not None and len(added) < room // 2:
            call.write(address, added)  # The kernel lists the rest, as fast as ever.
            call.arguments[1:3] = address + len(added), room - len(added)
            call.after = lambda result: result if result < 0 else result + len(added)
            return
        if not position or folder.path not in self._kept:
            self._keep(folder)
        records, answer = self._kept[folder.path], bytearray()
        for place in range(bisect.bisect_left(records, (position + 1,)), len(records)):
            if len(answer) + len(records[place][1]) > room:
                if not answer:
                    raise failure(errno.EINVAL)
                break
            position, record = records[place]
            answer += record
        call.write(address, bytes(answer))
        # The position stays with the descriptor, where dup and rewinddir expect it.
        call.become("lseek", descriptor, position, os.SEEK_SET)
        call.after = lambda result: result if result < 0 else len(answer)

    def _only_added(self, folder: Place) -> bytes | None:
        """The records of the run's new entries, for a huge folder from which nothing has to be left out."""
        if os.stat(folder.path).st_size < HUGE or os.access(f"{folder.path}/sweep.json", os.F_OK):
            return None
        deleted = (os.fsdecode(mark.read_bytes()) for mark in Path(self.view.marks).glob("*"))
        if any(os.path.dirname(path) == folder.path for path in (*deleted, *self.view.trees.values())):
            return None
        new = (entry for name, entry in _scan(folder.copy).items() if not os.path.lexists(f"{folder.path}/{name}"))
        return b"".join(_record(entry.name, entry.inode(), _kind(entry), 0) for entry in new)

    def _keep(self, folder: Place) -> None:
        places = {name: place for place, name in enumerate([".", "..", *os.listdir(folder.path)])}
        found = {name: (os.stat(f"{folder.path}/{name}").st_ino, FOLDER) for name in (".", "..")}
        found |= {name: (entry.inode(), _kind(entry)) for name, entry in entries(self.view, folder).items()}
        joined: dict[int, bytes] = {}  # Two names may have one hash, and must then be handed over together.
        for name, (inode, kind) in found.items():
            place = places[name] if name in places else FIRST_OF_THE_RUNS + zlib.crc32(os.fsencode(name))
            joined[POSITIONS[place]] = joined.get(POSITIONS[place], b"") + _record(name, inode, kind, POSITIONS[place])
        if len(self._kept) >= MOST_KEPT:
            del self._kept[next(iter(self._kept))]
        self._kept[folder.path] = sorted(joined.items())


def _position(thread: int, descriptor: int) -> int:
    with open(f"/proc/{thread}/fdinfo/{descriptor}") as file:
        return int(file.readline().removeprefix("pos:"))


def _kind(entry: os.DirEntry[str]) -> int:
    if entry.is_symlink():
        return LINK
    return FOLDER if entry.is_dir() else FILE if entry.is_file() else UNKNOWN


def _record(name: str, inode: int, kind: int, position: int) -> bytes:
    raw = os.fsencode(name)
    length = (HEADER.size + len(raw) + 8) & ~7
    return (HEADER.pack(inode, position, length, kind) + raw).ljust(length, b"\0")
