"""The system calls that name a file, as they act in a view.

Most only get another path, and the kernel does the rest. To delete, rename and list, the tracer does the work.
"""

import errno
import os
import struct
from collections.abc import Callable
from functools import partial
from stat import S_ISCHR, S_ISDIR, S_ISREG, S_IWUSR
from typing import NamedTuple

from sweepgrad.folder.round import Journal
from sweepgrad.sandbox.files.changes import Changes
from sweepgrad.sandbox.files.copies import Refused
from sweepgrad.sandbox.files.libraries import Libraries
from sweepgrad.sandbox.files.listing import Listings
from sweepgrad.sandbox.files.reads import Reads
from sweepgrad.sandbox.files.view import Missing, Place, is_a_name
from sweepgrad.sandbox.kernel.call import AT_FDCWD, Call, Handler
from sweepgrad.sandbox.kernel.libc import failure

AT_SYMLINK_NOFOLLOW, AT_REMOVEDIR, AT_SYMLINK_FOLLOW = 0x100, 0x200, 0x400
RENAME_NOREPLACE = 1
STATX_INODE, STATX_DEVICE = 32, 136  # places in struct statx
LONGEST_FIRST_LINE = 256
WRITING = os.O_WRONLY | os.O_RDWR | os.O_TRUNC
# Kinds of note in the journal, from which the check of a resume learns what a run did with its own files
REOPENED, LISTED_ITS_OWN, IN_THE_BACKGROUND = "reopened", "listed its own", "wrote in the background"


class Named(NamedTuple):
    """How a call names a file. The numbers are places among its arguments."""

    path: int
    at: bool = False  # The argument before the path is the folder that it starts from.
    follow: bool = True  # a link at the end of the path
    flags: int | None = None  # which may hold AT_SYMLINK_NOFOLLOW


FIRST, LINK_ITSELF, AT, LINK_AT = Named(0), Named(0, follow=False), Named(1, True), Named(1, True, follow=False)
OPENS = {"open": FIRST, "openat": AT, "creat": FIRST}
READ_ONLY = {
    **dict.fromkeys(("access", "statfs", "getxattr", "listxattr"), FIRST),
    **dict.fromkeys(("readlink", "lgetxattr", "llistxattr"), LINK_ITSELF),
    "readlinkat": LINK_AT,
    "faccessat": AT,
    "faccessat2": Named(1, True, flags=3),
    "execveat": Named(1, True, flags=4),
    "inotify_add_watch": Named(1),
}
STATS = {"stat": FIRST, "lstat": LINK_ITSELF, "newfstatat": Named(1, True, flags=3), "statx": Named(1, True, flags=2)}
CHANGES = {
    **dict.fromkeys(("truncate", "chmod", "chown", "utime", "utimes", "setxattr", "removexattr"), FIRST),
    **dict.fromkeys(("lchown", "lsetxattr", "lremovexattr"), LINK_ITSELF),
    **dict.fromkeys(("fchmodat", "futimesat"), AT),
    **dict.fromkeys(("fchmodat2", "utimensat"), Named(1, True, flags=3)),
    "fchownat": Named(1, True, flags=4),
}
# These change a file through its descriptor, which may be the user's file, opened only for reading.
BY_NAME = {"fchmod": "fchmodat", "fchown": "fchownat", "fsetxattr": "setxattr", "fremovexattr": "removexattr"}
MAKES = {
    **dict.fromkeys(("mkdir", "mknod"), LINK_ITSELF),
    **dict.fromkeys(("mkdirat", "mknodat"), LINK_AT),
    "symlink": Named(1, follow=False),
    "symlinkat": Named(2, True, follow=False),
}
REMOVES = {"unlink": LINK_ITSELF, "rmdir": LINK_ITSELF, "unlinkat": LINK_AT}
SECOND, SECOND_AT = Named(1, follow=False), Named(3, True, follow=False)


def asked_for(call: Call, named: Named) -> str:
    """The absolute path that the kernel would take. With no path, the call is about its descriptor."""
    path = call.path(named.path)
    if path.startswith("/"):
        return path
    descriptor = call.integer(named.path - 1) if named.at else AT_FDCWD
    if not path and descriptor == AT_FDCWD:
        raise failure(errno.ENOENT)
    start = call.opened_as(descriptor)
    if not is_a_name(start):  # such as a folder that has been deleted. The kernel knows best what becomes of that.
        start = call.in_proc(descriptor)
    return f"{start}/{path}" if path else start


def open_flags(call: Call) -> int:
    return os.O_CREAT | os.O_WRONLY | os.O_TRUNC if call.name == "creat" else call.integer(OPENS[call.name].path + 1)


class FileCalls:
    def __init__(
        self, changes: Changes, reads: Reads, journal: Journal, to_read: Callable[[str], str], notes_its_own: bool
    ) -> None:
        """`to_read` may give another file to read in the place of one."""
        self.notes_its_own = notes_its_own
        self._main_thread: int | None = None  # It makes the first call.
        self._noted: set[tuple[str, str]] = set()
        self.view, self.changes, self.reads, self.journal, self.to_read = changes.view, changes, reads, journal, to_read
        self.listings, self.libraries = Listings(self.view), Libraries(self.view)

    def handlers(self) -> dict[str, Handler]:
        table: dict[str, Handler] = {"chdir": self.chdir, "getcwd": self.getcwd, "getdents64": self.list_folder}
        table |= {"execve": self.execute, "link": self.link, "linkat": self.link}
        table |= dict.fromkeys(OPENS, self.open) | dict.fromkeys(READ_ONLY | STATS, self.read_only)
        table |= dict.fromkeys(CHANGES, self.change) | dict.fromkeys(BY_NAME, self.change_open_file)
        table |= dict.fromkeys(MAKES, self.make) | dict.fromkeys(REMOVES, self.remove)
        table |= dict.fromkeys(("rename", "renameat", "renameat2"), self.rename)
        return {name: partial(self._noting_refusals, handler) for name, handler in table.items()}

    def _noting_refusals(self, handler: Handler, call: Call) -> None:
        self._main_thread = self._main_thread or call.thread
        try:
            handler(call)
        except Refused as refused:
            self.journal.note("refused", path=refused.filename, why=refused.strerror)
            raise

    def _find(self, call: Call, named: Named, asked: str) -> Place:
        follow = named.follow and not (named.flags and call.arguments[named.flags] & AT_SYMLINK_NOFOLLOW)
        return self.view.find(asked, follow, call.thread)

    def _find_to_read(self, call: Call, named: Named, asked: str) -> Place:
        try:
            place = self._find(call, named, asked)
        except Missing as missing:
            self.reads.missed(missing.filename)
            raise
        if place.copy and not place.mode:
            self.reads.missed(place.path)
            raise failure(errno.ENOENT)
        return place

    def _redirect(self, call: Call, named: Named, asked: str, on_disk: str) -> None:
        """Each change of a call costs a second stop, so one that gets there by itself is left alone."""
        if on_disk != asked.replace("/./", "/").removesuffix("/."):
            call.arguments[named.path] = call.lend_path(on_disk)

    def open(self, call: Call) -> None:
        named, flags = OPENS[call.name], open_flags(call)
        asked = asked_for(call, named)
        if flags & (WRITING | os.O_CREAT):
            return self._open_to_write(call, asked, flags)
        if self.libraries.hold_unchanged(asked):
            self.reads.opened(asked)
            return self._redirect(call, named, asked, self.to_read(asked))
        place = self._find_to_read(call, named._replace(follow=not flags & os.O_NOFOLLOW), asked)
        if S_ISREG(place.mode) and not place.copied:
            self.reads.opened(place.path, self.view.name_of(asked))
        elif place.has_original and flags & os.O_DIRECTORY and not flags & os.O_PATH:
            self.reads.listed(place.path)
        elif place.copied:
            self._note_its_own(place)
        self._redirect(call, named, asked, self.to_read(place.on_disk) if S_ISREG(place.mode) else place.to_open)

    def _note_its_own(self, place: Place) -> None:
        kind = LISTED_ITS_OWN if S_ISDIR(place.mode) else REOPENED
        if self.notes_its_own and (kind, place.path) not in self._noted:
            self._noted.add((kind, place.path))
            self.journal.note(kind, path=place.path, modified=os.lstat(place.on_disk).st_mtime_ns)

    def _open_to_write(self, call: Call, asked: str, flags: int) -> None:
        must_be_new = flags & os.O_CREAT and flags & os.O_EXCL
        named = OPENS[call.name]._replace(follow=not (must_be_new or flags & os.O_NOFOLLOW))
        if flags & os.O_CREAT and asked.endswith("/"):
            self._find(call, named, asked.rstrip("/"))
            raise failure(errno.EISDIR)
        place = (self._find if flags & os.O_CREAT else self._find_to_read)(call, named, asked)
        if S_ISREG(place.mode) and not place.copied and not flags & (os.O_WRONLY | os.O_TRUNC):
            self.reads.opened(place.path, self.view.name_of(asked))
        elif S_ISREG(place.mode) and not flags & (os.O_WRONLY | os.O_TRUNC):
            self._note_its_own(place)
        if self.notes_its_own and place.copy and call.thread != self._main_thread and not S_ISCHR(place.mode):
            self.journal.note(IN_THE_BACKGROUND, path=place.path)
        if S_ISREG(place.mode) and flags & WRITING and not must_be_new and not _is_writable(place.on_disk):
            raise failure(errno.EACCES)
        if os.path.basename(place.path).startswith("output-") and not place.copy and call.name != "creat":
            # `> /dev/stderr` would empty the rank's output before the supervisor has read it.
            call.arguments[named.path + 1] = flags & ~os.O_TRUNC | os.O_APPEND
        if must_be_new:
            on_disk = self.changes.to_make(place)
        elif flags & WRITING or not place.mode:
            on_disk = self.changes.to_write(place, keep=not flags & os.O_TRUNC)
        else:
            on_disk = place.on_disk
        self._redirect(call, named, asked, on_disk)

    def read_only(self, call: Call) -> None:
        named = STATS.get(call.name) or READ_ONLY[call.name]
        if self.libraries.hold_unchanged(asked := asked_for(call, named)):
            return
        place = self._find_to_read(call, named, asked)
        if place.has_original and not place.copied:
            self.reads.found(place.path)
        self._redirect(call, named, asked, place.on_disk)
        if place.is_merged and call.name in STATS:
            answer_at = call.arguments[4 if call.name == "statx" else named.path + 1]
            call.after = partial(_keep_identity, call, answer_at, place)

    def execute(self, call: Call) -> None:
        """The kernel would look for a script's interpreter on the real disk, and tell it the path of the copy."""
        place = self._find_to_read(call, FIRST, asked := asked_for(call, FIRST))
        if place.has_original and not place.copied:
            self.reads.opened(place.path, self.view.name_of(asked))
        if words := _interpreter(place):
            interpreter = self.view.find(os.path.join(call.opened_as(AT_FDCWD), words[0]), True, call.thread)
            if place.copied or interpreter.on_disk != os.path.realpath(words[0]):
                pointers = [*map(call.lend_path, words), call.arguments[0], *call.pointers(1)[1:], 0]
                call.arguments[1] = call.lend(struct.pack(f"{len(pointers)}Q", *pointers))
                call.arguments[0] = call.lend_path(interpreter.on_disk)
                return
        self._redirect(call, FIRST, asked, place.on_disk)

    def change(self, call: Call) -> None:
        named = CHANGES[call.name]
        place = self._find(call, named, asked := asked_for(call, named))
        if place.copy and not place.mode:
            raise failure(errno.ENOENT)
        self._redirect(call, named, asked, self.changes.to_change(place))

    def change_open_file(self, call: Call) -> None:
        path = call.opened_as(call.integer(0))
        if is_a_name(path) and (on_disk := self.changes.to_change(self.view.find(path))) != path:
            name, rest = BY_NAME[call.name], call.arguments[1:5]
            if name.endswith("at"):
                call.become(name, AT_FDCWD, call.lend_path(on_disk), *rest[:2], 0)
            else:
                call.become(name, call.lend_path(on_disk), *rest)

    def make(self, call: Call) -> None:
        named = MAKES[call.name]
        asked = asked_for(call, named)
        self._redirect(call, named, asked, self.changes.to_make(self._find(call, named, asked.rstrip("/"))))

    def remove(self, call: Call) -> None:
        named = REMOVES[call.name]
        folder = call.name == "rmdir" or bool(named.at and call.arguments[2] & AT_REMOVEDIR)
        asked = asked_for(call, named)
        if folder and asked.endswith("/."):
            raise failure(errno.EINVAL)
        self.changes.remove(self._find(call, named, asked.rstrip("/") if folder else asked), folder)
        call.answer(0)

    def rename(self, call: Call) -> None:
        both = (LINK_ITSELF, SECOND) if call.name == "rename" else (LINK_AT, SECOND_AT)
        source, target = (self._find(call, named, asked_for(call, named).rstrip("/")) for named in both)
        flags = call.integer(4) if call.name == "renameat2" else 0
        if flags & ~RENAME_NOREPLACE:  # as on a file system that cannot exchange two files
            raise failure(errno.EINVAL)
        if flags and os.path.lexists(target.on_disk):
            raise failure(errno.EEXIST)
        self.changes.rename(source, target)
        call.answer(0)

    def link(self, call: Call) -> None:
        old, new = (LINK_ITSELF, SECOND) if call.name == "link" else (LINK_AT, SECOND_AT)
        old = old._replace(follow=bool(old.at and call.arguments[4] & AT_SYMLINK_FOLLOW))
        source = self._find(call, old, asked_for(call, old))
        if source.copy and not source.mode:
            raise failure(errno.ENOENT)
        target = self.changes.to_make(self._find(call, new, asked_for(call, new)))
        call.arguments[old.path] = call.lend_path(self.changes.to_change(source))
        call.arguments[new.path] = call.lend_path(target)

    def chdir(self, call: Call) -> None:
        place = self._find_to_read(call, FIRST, asked := asked_for(call, FIRST))
        self._redirect(call, FIRST, asked, place.to_open)

    def getcwd(self, call: Call) -> None:
        on_disk = call.opened_as(AT_FDCWD)
        if is_a_name(on_disk) and (name := self.view.name_of(on_disk)) != on_disk:
            answer = os.fsencode(name) + b"\0"
            if len(answer) > call.arguments[1]:
                raise failure(errno.ERANGE)
            call.write(call.arguments[0], answer)
            call.answer(len(answer))

    def list_folder(self, call: Call) -> None:
        on_disk = call.opened_as(call.integer(0))
        if not is_a_name(on_disk) or self.libraries.hold_unchanged(on_disk):
            return
        if S_ISDIR((place := self.view.find(on_disk)).mode) and place.has_original:
            self.listings.serve(call, place)


def _interpreter(place: Place) -> list[str]:
    """What follows the #! of a script that may be run: a program, and one argument at most."""
    if not S_ISREG(place.mode) or not os.access(place.on_disk, os.R_OK | os.X_OK):
        return []
    with open(place.on_disk, "rb") as file:
        line = file.readline(LONGEST_FIRST_LINE)
    return os.fsdecode(line[2:]).strip().split(None, 1) if line.startswith(b"#!") else []


def _is_writable(path: str) -> bool:
    """By its mode alone, as its copy will be: a read-only disk or another owner is no reason to refuse."""
    return os.geteuid() == 0 or bool(os.stat(path).st_mode & S_IWUSR)


def _keep_identity(call: Call, address: int, folder: Place, result: int) -> int:
    """A merged folder has its copy's mode and times, but the user's device and inode, as when it is opened."""
    if result == 0:
        status = os.stat(folder.path)
        if call.name == "statx":
            call.write(address + STATX_INODE, struct.pack("Q", status.st_ino))
            call.write(address + STATX_DEVICE, struct.pack("II", os.major(status.st_dev), os.minor(status.st_dev)))
        else:
            call.write(address, struct.pack("QQ", status.st_dev, status.st_ino))
    return result


def in_place(reads: Reads, to_read: Callable[[str], str]) -> dict[str, Handler]:
    """The handlers for a run that writes where it likes. They only note what it reads."""

    def note(call: Call) -> None:
        named = OPENS[call.name]
        asked = asked_for(call, named)
        if not open_flags(call) & WRITING and os.path.isfile(asked):
            reads.opened(os.path.normpath(asked))
            if (other := to_read(asked)) != asked:
                call.arguments[named.path] = call.lend_path(other)

    return dict.fromkeys(OPENS, note)
