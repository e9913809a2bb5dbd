"""Where a path leads in one run's view of the files: to the run's own copy if there is one, or else to the user's file.

The view keeps nothing in memory that can change, so all ranks share it through the cell's folder.
"""

import contextlib
import errno
import hashlib
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from stat import S_IFDIR, S_ISDIR, S_ISLNK

from sweepgrad.folder.files import open_folder
from sweepgrad.sandbox.kernel.libc import failure
from sweepgrad.sandbox.kernel.seccomp import PASS

MOST_DETOURS = 100  # symbolic links and `..` in one path
KERNELS_OWN = ("/proc/", "/sys/")
LEADS_OUT_OF_PROC = re.compile(r"/proc/[^/]+(/task/\d+)?/(cwd|root|fd/\d+)(/|$)")


@dataclass(slots=True)
class Place:
    path: str  # as the script knows it: absolute, with links resolved
    copy: str = ""  # where the run's own version lies, or would. Empty for a place that is used as it is
    mode: int = 0  # 0 if nothing is there. Not known for a place that is used as it is
    copied: bool = False  # The run has a version of its own.
    has_original: bool = False  # The user has a file there, and the run has not deleted it.

    @property
    def on_disk(self) -> str:
        return self.copy if self.copied or (self.copy and not self.has_original) else self.path

    @property
    def is_merged(self) -> bool:
        """A folder of the user's in which the run has changed something."""
        return self.copied and self.has_original and S_ISDIR(self.mode)

    @property
    def to_open(self) -> str:
        """A merged folder stays the user's, since a program that walks a tree checks that folders stay the same."""
        return self.path if self.is_merged else self.on_disk


class View:
    def __init__(self, trees: Mapping[str, str], marks: str, own: Iterable[str], shared_by_nodes: bool) -> None:
        """`trees` gives, for each of some folders, the one that takes the run's changes under it. One must be for /.

        `marks` holds a file for each deletion. `own` are sweepgrad's folders, which the rank really writes.
        """
        resolved = {os.path.realpath(root).rstrip("/"): os.path.realpath(tree) for root, tree in trees.items()}
        self.trees = dict(sorted(resolved.items(), key=lambda item: -len(item[0])))  # the deepest first
        self.marks = os.path.realpath(marks)
        self._own = tuple({f"{name}/" for path in own for name in (os.path.abspath(path), os.path.realpath(path))})
        self._copies = tuple(f"{tree}/" for tree in self.trees.values())
        self._shared_by_nodes = shared_by_nodes
        self._folders: set[str] = set()  # the user's, known to be no links

    def root_of(self, path: str) -> str:
        for root in self.trees:
            if f"{path}/".startswith(f"{root}/"):
                return root
        raise ValueError(f"{path} is not absolute")

    def copy_of(self, path: str) -> str:
        root = self.root_of(path)
        return self.trees[root] + path[len(root) :].rstrip("/")

    def name_of(self, on_disk: str) -> str:
        """The reverse of `copy_of`. Any other path is its own name."""
        if f"{on_disk}/".startswith(self._copies):
            for root, tree in self.trees.items():
                if f"{on_disk}/".startswith(f"{tree}/"):
                    return root + on_disk[len(tree) :] or "/"
        return on_disk

    def has_changes_in(self, folder: str) -> bool:
        """It does not stop at the tracer, so the rank may ask too."""
        return os.access(self.copy_of(folder), os.F_OK, dir_fd=PASS)

    def mark_of(self, path: str) -> str:
        """The file that says that the run has deleted `path`, with all that was under it."""
        return f"{self.marks}/{name_of_the_mark(path)}"

    def find(self, path: str, follow: bool = True, process: int | str = "self") -> Place:
        """`path` is absolute, and its last part need not exist. Raises what the system would if the way is barred.

        `process` is the one that /proc/self stands for.
        """
        names_a_folder = path.endswith(("/", "/."))
        for _ in range(MOST_DETOURS):
            found = self._walk(self.name_of(_tidy(path)), follow or names_a_folder, process)
            if isinstance(found, str):
                path = found
            elif names_a_folder and found.mode and not S_ISDIR(found.mode):
                raise failure(errno.ENOTDIR)
            else:
                return found
        raise failure(errno.ELOOP)

    def _walk(self, path: str, follow: bool, process: int | str) -> Place | str:
        """Goes down both trees at once. At a link or a `..` it returns the path to try instead."""
        if path.startswith(KERNELS_OWN):
            return _out_of_proc(path, follow, process)
        if f"{path}/".startswith(self._own):
            return os.path.normpath(path) if "/../" in f"{path}/" else Place(path)
        here = self.root_of(path)
        copy = self.trees[here]
        mode, copied, has_original = S_IFDIR, bool(self._own_mode(copy)), True
        names = path[len(here) :].split("/")[1:]
        for done, name in enumerate(names, 1):
            if name == "..":
                return "/".join([here.rpartition("/")[0], *names[done:]])
            parent, here, copy, is_last = here, f"{here}/{name}", f"{copy}/{name}", done == len(names)
            mode = self._users_mode(here) if has_original else 0
            # Under a folder that has no copy, the run has changed nothing.
            has_original = bool(mode) and not (copied and self._own_mode(self.mark_of(here)))
            copys_mode = self._own_mode(copy) if copied else 0
            copied, mode = bool(copys_mode), copys_mode or (mode if has_original else 0)
            if S_ISLNK(mode) and (follow or not is_last):
                target = os.readlink(copy if copied else here)
                return "/".join([target if target[0] == "/" else f"{parent}/{target}", *names[done:]])
            if not is_last and not S_ISDIR(mode):
                raise Missing(errno.ENOTDIR if mode else errno.ENOENT, "", path)
        return Place(here or "/", copy, mode, copied, has_original)

    def _own_mode(self, on_disk: str) -> int:
        """NFS remembers for up to a minute that a file was missing, unless its folder is opened."""
        if not (mode := mode_of(on_disk)) and self._shared_by_nodes:
            with contextlib.suppress(OSError):
                open_folder(Path(on_disk).parent)
            return mode_of(on_disk)
        return mode

    def _users_mode(self, path: str) -> int:
        if path in self._folders:
            return S_IFDIR
        if S_ISDIR(mode := mode_of(path)):
            self._folders.add(path)
        return mode


class Missing(OSError):
    """A folder on the way to `filename` is not there."""


def name_of_the_mark(path: str) -> str:
    return hashlib.sha1(os.fsencode(path), usedforsecurity=False).hexdigest()


def _tidy(path: str) -> str:
    """Without `.`, doubled slashes or a last one. The root is empty."""
    if "/." in path or "//" in path or path.endswith("/"):
        return "".join(f"/{name}" for name in path.split("/") if name not in ("", "."))
    return path


def _out_of_proc(path: str, follow: bool, process: int | str) -> Place | str:
    """/proc has links to a process's working directory and open files, and /dev/stdout leads through one."""
    link = LEADS_OUT_OF_PROC.match(path)
    if not link and "/../" in f"{path}/":
        return os.path.realpath(path) if path.startswith("/sys/") else os.path.normpath(path)
    if not link or not (follow or link[3]):
        return Place(path)
    target = os.readlink(re.sub(r"^/proc/(thread-)?self", f"/proc/{process}", link[0].rstrip("/")))
    return f"{target}/{path[link.end() :]}" if is_a_name(target) else Place(path)


def is_a_name(target: str) -> bool:
    """Of what /proc says that a descriptor leads to, which may be a pipe or a file that has been deleted."""
    return target.startswith("/") and (not target.endswith(" (deleted)") or os.path.lexists(target))


def mode_of(on_disk: str) -> int:
    try:
        return os.lstat(on_disk).st_mode
    except (FileNotFoundError, NotADirectoryError):
        return 0
