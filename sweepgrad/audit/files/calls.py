"""Python's own file functions, as they act in a view. pathlib, shutil, glob, tempfile and imports are built on them."""

import errno
import os
from collections.abc import Callable
from stat import S_ISDIR
from typing import Any

from sweepgrad.audit.files import changes, listing
from sweepgrad.audit.files.view import Place, View, failure, path_of_descriptor, real

Call = Callable[..., Any]
WRITING = os.O_WRONLY | os.O_RDWR | os.O_TRUNC
LOOKING = ("stat", "lstat", "access", "readlink", "statvfs", "pathconf", "getxattr", "listxattr")
CHANGING = ("chmod", "lchmod", "chown", "lchown", "utime", "truncate", "setxattr", "removexattr", "chflags")
ON_THE_LINK = ("lstat", "readlink", "lchmod", "lchown")


class Calls:
    """Each method takes the function that it replaces, and then that function's arguments."""

    def __init__(self, view: View) -> None:
        self.view = view

    def of_os(self) -> dict[str, Call]:
        table: dict[str, Call] = dict.fromkeys(LOOKING, self.look) | dict.fromkeys(CHANGING, self.change)
        table |= dict.fromkeys(("mkdir", "mkfifo", "mknod"), self.make)
        table |= dict.fromkeys(("remove", "unlink", "rmdir"), self.remove)
        table |= dict.fromkeys(("rename", "replace"), self.rename)
        table |= dict.fromkeys(("getcwd", "getcwdb"), self.getcwd)
        table |= dict.fromkeys(("fchmod", "fchown"), self.change_open_file)
        table |= {"open": self.open_descriptor, "link": self.link, "symlink": self.symlink, "chdir": self.chdir}
        table |= {"listdir": self.listdir, "scandir": self.scandir}
        return {name: call for name, call in table.items() if hasattr(os, name)}

    def _find(self, original: Call, path: Any, options: dict[str, Any]) -> Place:
        follow = original.__name__ not in ON_THE_LINK and options.get("follow_symlinks", True)
        return self.view.find(path, follow, options.pop("dir_fd", None))

    def look(self, original: Call, path: Any, *args: Any, **options: Any) -> Any:
        if isinstance(path, int):
            return original(path, *args, **options)
        try:
            on_disk = self._find(original, path, options).on_disk
            return original(os.fsencode(on_disk) if isinstance(path, bytes) else on_disk, *args, **options)
        except OSError as error:
            if original is real.access:
                return False
            raise about(error, path) from None

    def change(self, original: Call, path: Any, *args: Any, **options: Any) -> Any:
        if isinstance(path, int):
            return original(self._own_descriptor(path), *args, **options)
        try:
            place = self._find(original, path, options)
            return original(changes.to_write(self.view, place) if place.mode else place.on_disk, *args, **options)
        except OSError as error:
            raise about(error, path) from None

    def change_open_file(self, original: Call, fd: int, *args: Any, **options: Any) -> None:
        (real.chmod if original is real.fchmod else real.chown)(self._own_descriptor(fd), *args, **options)

    def _own_descriptor(self, descriptor: int) -> int | str:
        """A file that is open only for reading may be the user's. Then this is the path of its copy."""
        path = path_of_descriptor(descriptor)
        if path.startswith("/") and real.fstat(descriptor).st_nlink and (place := self.view.find(path)).copy:
            return changes.to_write(self.view, place)
        return descriptor

    def open(self, original: Call, file: Any, *args: Any, **options: Any) -> Any:
        """With an opener, the file keeps the name that the script gave. The script's own opener will call os.open."""
        if len(args) < (7 if original.__name__ == "open" else 3) and options.get("opener") is None:
            options["opener"] = self._opener
        return original(file, *args, **options)

    def _opener(self, path: Any, flags: int) -> int:
        return self.open_descriptor(real.open, path, flags, 0o666)

    def open_descriptor(
        self, original: Call, path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None
    ) -> int:
        must_be_new = flags & os.O_CREAT and flags & os.O_EXCL
        try:
            place = self.view.find(path, not (must_be_new or flags & os.O_NOFOLLOW), dir_fd)
            if flags & os.O_CREAT and os.fsdecode(path).endswith("/"):
                raise failure(errno.EISDIR)
            if must_be_new:
                return original(changes.to_make(self.view, place), flags, mode)
            if flags & (WRITING if place.mode else os.O_CREAT):
                return original(changes.to_write(self.view, place, keep=not flags & os.O_TRUNC), flags, mode)
            return original(place.on_disk, flags, mode)
        except OSError as error:
            raise about(error, path) from None

    def make(self, original: Call, path: Any, *args: Any, dir_fd: int | None = None, **options: Any) -> None:
        try:
            original(changes.to_make(self.view, self.view.find(path, False, dir_fd)), *args, **options)
        except OSError as error:
            raise about(error, path) from None

    def remove(self, original: Call, path: Any, *, dir_fd: int | None = None) -> None:
        try:
            if original is real.rmdir and os.path.basename(os.fsdecode(path)) == ".":
                raise failure(errno.EINVAL)
            changes.remove(self.view, self.view.find(path, False, dir_fd), folder=original is real.rmdir)
        except OSError as error:
            raise about(error, path) from None

    def rename(
        self, original: Call, src: Any, dst: Any, *, src_dir_fd: int | None = None, dst_dir_fd: int | None = None
    ) -> None:
        try:
            changes.rename(self.view, self.view.find(src, False, src_dir_fd), self.view.find(dst, False, dst_dir_fd))
        except OSError as error:
            raise about(error, src, dst) from None

    def link(self, original: Call, src: Any, dst: Any, **options: Any) -> None:
        try:
            source = self.view.find(src, False, options.pop("src_dir_fd", None))
            if source.copy and not source.mode:
                raise failure(errno.ENOENT)
            new = changes.to_make(self.view, self.view.find(dst, False, options.pop("dst_dir_fd", None)))
            original(changes.to_write(self.view, source), new, follow_symlinks=False)
        except OSError as error:
            raise about(error, src, dst) from None

    def symlink(
        self, original: Call, src: Any, dst: Any, target_is_directory: bool = False, *, dir_fd: int | None = None
    ) -> None:
        try:
            original(src, changes.to_make(self.view, self.view.find(dst, False, dir_fd)))
        except OSError as error:
            raise about(error, src, dst) from None

    def chdir(self, original: Call, path: Any) -> None:
        try:
            original(folder_on_disk(self._folder(path)))
        except OSError as error:
            raise about(error, path) from None

    def getcwd(self, original: Call) -> str | bytes:
        name = self.view.name_of(real.getcwd())
        return name if original is real.getcwd else os.fsencode(name)

    def _folder(self, path: Any) -> Place:
        return self.view.find(".", dir_fd=path) if isinstance(path, int) else self.view.find(path)

    def listdir(self, original: Call, path: Any = None) -> list[Any]:
        try:
            place = self._folder("." if path is None else path)
            names = list(listing.entries(self.view, place)) if place.copy else original(place.path)
        except OSError as error:
            raise about(error, path) from None
        return list(map(os.fsencode, names)) if isinstance(path, bytes) else names

    def scandir(self, original: Call, path: Any = None) -> listing.Scan:
        path = "." if path is None else path if isinstance(path, int) else os.fspath(path)
        try:
            found = listing.entries(self.view, self._folder(path))
        except OSError as error:
            raise about(error, path) from None
        return listing.Scan(listing.Entry(self.view, entry, path) for entry in found.values())


def folder_on_disk(place: Place) -> str:
    """The user's own folder if there is one, since native code and other programs expect their files there."""
    is_the_users = S_ISDIR(place.mode) and not place.deleted and real.access(place.path + "/", os.F_OK)
    return place.path if is_the_users else place.on_disk


def about(error: OSError, path: Any, other: Any = None) -> OSError:
    """The error names the paths that the script gave."""
    error.filename = os.fspath(path) if isinstance(path, os.PathLike) else path
    if other is not None:
        error.filename2 = os.fspath(other)
    return error
