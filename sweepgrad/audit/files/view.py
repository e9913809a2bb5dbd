"""Where a path leads in one run's view of the files: to the run's own copy if there is one, or else to the user's file.

The view keeps nothing in memory that can change, so all ranks and workers share it through the cell's folder.
"""

import errno
import hashlib
import os
from dataclasses import dataclass
from stat import S_IFDIR, S_ISDIR, S_ISLNK
from types import SimpleNamespace
from typing import Any

from sweepgrad.audit.files.shared import Shared
from sweepgrad.folder.store import ScriptFiles

real = SimpleNamespace(**vars(os))  # os, as it is before its functions are replaced
MOST_DETOURS = 100  # symbolic links and `..` in one path


@dataclass(slots=True)
class Place:
    path: str  # as the script knows it: absolute, with links resolved
    copy: str = ""  # where the run's own version lies, or would. Empty for a place that is shared, and really written
    mode: int = 0  # 0 if nothing is there. Not known for a shared place
    copied: bool = False
    deleted: bool = False  # The user's file at `path`, if there is one, is hidden.

    @property
    def on_disk(self) -> str:
        return self.copy if self.copied or self.deleted else self.path


class View:
    def __init__(self, files: ScriptFiles, workdir: str, shared: Shared) -> None:
        self.files, self.shared = files, shared
        self.workdir = workdir.rstrip("/")
        self.inside, self.outside, self.marks = map(os.path.realpath, (files.inside, files.outside, files.deleted))
        self._folders: set[str] = set()  # the user's, known to be no links

    def copy_of(self, path: str) -> str:
        if (path + "/").startswith(self.workdir + "/"):
            return self.inside + path[len(self.workdir) :]
        return self.outside + path

    def name_of(self, on_disk: str) -> str:
        """The reverse of `copy_of`. Any other path is its own name."""
        for tree, root in ((self.inside, self.workdir), (self.outside, "")):
            if (on_disk + "/").startswith(tree + "/"):
                return root + on_disk[len(tree) :] or "/"
        return on_disk

    def mark_of(self, path: str) -> str:
        """The file that says that the run has deleted `path`, with all that was under it."""
        return f"{self.marks}/{hashlib.sha1(os.fsencode(path), usedforsecurity=False).hexdigest()}"

    def find(self, given: Any, follow: bool = True, dir_fd: int | None = None) -> Place:
        """Raises what the system would if the way there is barred. The last part of the path need not exist."""
        path = os.fsdecode(given)
        if not path:
            raise failure(errno.ENOENT)
        if path[0] != "/":
            start = real.getcwd() if dir_fd is None else path_of_descriptor(dir_fd)
            path = f"{self.name_of(start).rstrip('/')}/{path}"
        if path.startswith(self.shared.prefixes) and "/.." not in path:
            return Place(path)
        names_a_folder = path.endswith(("/", "/."))
        for _ in range(MOST_DETOURS):
            found = self._walk(path, follow or names_a_folder)
            if isinstance(found, str):
                path = found
            elif names_a_folder and found.mode and not S_ISDIR(found.mode):
                raise failure(errno.ENOTDIR)
            else:
                return found
        raise failure(errno.ELOOP)

    def _walk(self, path: str, follow: bool) -> Place | str:
        """Goes down both trees at once. At a link or a `..` it returns the path to try instead."""
        here = self.workdir if path.startswith(self.workdir + "/") else ""
        names = [name for name in path[len(here) :].split("/") if name and name != "."]
        if not names:
            return Place(here or "/", self.copy_of(here), S_IFDIR, bool(mode_of(self.copy_of(here))))
        copied, deleted, mode = True, False, 0
        for left, name in zip(range(len(names) - 1, -1, -1), names, strict=True):
            if name == "..":
                return "/".join([here.rpartition("/")[0], ".", *names[len(names) - left :]])
            parent, here = here, f"{here}/{name}"
            if self.shared.begins_at(here, parent, name):
                rest = names[len(names) - left :]
                if ".." in rest:
                    return os.path.normpath("/".join([here, *rest]))
                return Place("/".join([here, *rest]))
            mode = 0
            if copied or here == self.workdir:  # Under a folder that has no copy, the run has changed nothing.
                deleted = deleted or real.access(self.mark_of(here), os.F_OK)
                mode = mode_of(self.copy_of(here))
                copied = bool(mode)
            if not mode and not deleted:
                mode = S_IFDIR if left and here in self._folders else mode_of(here)
                if left and S_ISDIR(mode):
                    self._folders.add(here)
            if S_ISLNK(mode) and (left or follow):
                target = real.readlink(self.copy_of(here) if copied else here)
                return "/".join([target if target[0] == "/" else f"{parent}/{target}", *names[len(names) - left :]])
            if left and not S_ISDIR(mode):
                raise failure(errno.ENOTDIR if mode else errno.ENOENT)
        return Place(here, self.copy_of(here), mode, copied, deleted)


def mode_of(on_disk: str) -> int:
    try:
        return real.lstat(on_disk).st_mode
    except (FileNotFoundError, NotADirectoryError):
        return 0


def failure(number: int) -> OSError:
    return OSError(number, os.strerror(number))


def path_of_descriptor(descriptor: int) -> str:
    return real.readlink(f"/proc/self/fd/{descriptor}")
