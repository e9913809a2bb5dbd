"""What a run was seen to use: files, folders and variables. Its result stands only while their stamps are the same.

A name that ends in / is a folder that was listed, and one that begins with $ is a variable.
"""

import contextlib
import functools
import hashlib
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from stat import S_ISDIR, S_ISLNK, S_ISREG

from sweepgrad.secrets import credentials
from sweepgrad.spec import environment
from sweepgrad.spec.source import is_library_file

SUFFIXES = (".py", ".yaml", ".yml", ".json", ".jsonnet", ".toml", ".ini", ".cfg", ".conf", ".gin", ".env", ".txt")
HASHED_BYTES = 2**20  # A larger file or folder is known by its size and time.
MOST_HASHED = 1000  # files of one run. Further ones are a data set's, and are known by their size and time too.
DIGITS, DIGITS_OF_A_VARIABLE = 16, 6  # of a hash
WORKDIR = ""  # the name under which the stamps hold the run's working directory
ABSENT, OUTLINE = "absent", "seen: "
EVERY_VARIABLE = "*"  # stands for all of them, for a script that goes through the environment
# Ranks never get these from the user's shell, or they differ from one shell to the next.
NOT_SETTINGS = ("SLURM_", "SSH_", "TMUX", "TERM", "XDG_SESSION", "SHLVL", "OLDPWD", "WINDOWID", "PYTEST_", "_")
UNKNOWN = {"$": "What the run read could not be seen."}  # It never counts as unchanged.
OF_THE_KERNEL = ("/proc/", "/sys/", "/run/", "/dev/")
OF_THE_MACHINE = ("/etc/", "/usr/", "/lib/", "/lib64/", "/bin/", "/sbin/", "/var/lib/")  # They differ between nodes.
_opened: dict[str, None] | None = None


def may_hold_settings(path: str) -> bool:
    return path.lower().endswith(SUFFIXES) or os.path.basename(path).startswith(".env")


def is_the_users(path: str) -> bool:
    if path.startswith(("/dev/shm/", "/run/media/", "/usr/src/", "/usr/local/src/", f"{os.getcwd()}/")):
        return True
    if path.startswith(OF_THE_MACHINE):
        return may_hold_settings(path) and not path.endswith(".conf")
    return not path.startswith(OF_THE_KERNEL)


def portable(path: str) -> str:
    """Relative if it lies in the working directory, since a project may be moved or checked out anew."""
    return path.removeprefix(f"{os.getcwd()}/") or "./"


def stamp(name: str, hashed: bool = True) -> str | None:
    """None for what is neither a file nor a folder, or cannot be read."""
    try:
        status = os.stat(name)
        if not (S_ISDIR if name.endswith("/") else S_ISREG)(status.st_mode):
            return None
        if status.st_size > HASHED_BYTES or not hashed:
            return f"{status.st_size} bytes at {status.st_mtime_ns}"
        if name.endswith("/"):
            return _hash(repr(sorted(one for one in os.listdir(name) if not one.startswith((".", "__")))).encode())
        return _hash(Path(name).read_bytes())
    except OSError:
        return None


def outline(path: str) -> str:
    """The stamp of something that a run asked after, and did not read."""
    try:
        status = os.lstat(path)
    except OSError:
        return ABSENT
    if S_ISLNK(status.st_mode):
        return f"{OUTLINE}a link to {_hash(os.fsencode(os.readlink(path)))}"
    return f"{OUTLINE}{status.st_size} bytes" if S_ISREG(status.st_mode) else f"{OUTLINE}there"


def may_be_a_setting(variable: str) -> bool:
    return not variable.startswith(NOT_SETTINGS)


def stamps_of_variables() -> dict[str, str]:
    """Too short to give a value away. A secret has none, since a new token changes no training."""
    found = {
        f"${name}": "secret" if credentials.is_secret(name, value) else _hash(os.fsencode(value))[:DIGITS_OF_A_VARIABLE]
        for name, value in sorted(environment.current().items())
        if may_be_a_setting(name)
    }
    return found | {f"${EVERY_VARIABLE}": _hash(repr(found).encode())}


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:DIGITS]


def _is_a_hash(stamp: str) -> bool:
    return " " not in stamp


def changed(stamps: Mapping[str, str], known: dict[tuple[str, str, str], bool]) -> bool:
    """`known` keeps the answer for each name and stamp that has been looked at."""
    workdir, variables = stamps.get(WORKDIR, ""), functools.cache(stamps_of_variables)
    for name, before in stamps.items():
        if (key := (workdir, name, before)) not in known:
            if name.startswith("$"):
                known[key] = variables().get(name, ABSENT) != before
            else:
                known[key] = name != WORKDIR and _has_changed(*key)
        if known[key]:
            return True
    return False


def _has_changed(workdir: str, name: str, before: str) -> bool:
    """A relative name counts both here and where the run was, since either may be what a new run would read."""
    paths = {os.path.join(folder, name) for folder in (os.getcwd(), workdir or os.getcwd())}
    if before == ABSENT:
        return any(map(os.path.lexists, paths))
    now = {outline(path) if before.startswith(OUTLINE) else stamp(path, _is_a_hash(before)) for path in paths}
    if now := now - {None, ABSENT}:
        return now != {before}
    if not os.path.isabs(name):
        return bool(workdir)  # An older release did not note it, and the file may have lain anywhere.
    # Where its whole folder is missing too, it may lie on a compute node or in a container, which says nothing.
    return os.path.isdir(os.path.dirname(name.rstrip("/")))


def conflicts(one: Mapping[str, str], other: Mapping[str, str]) -> list[str]:
    """The code and settings files that two runs saw with other contents."""
    both = (name for name in one.keys() & other.keys() if may_hold_settings(name) and not name.startswith("$"))
    return sorted(name for name in both if one[name] != other[name] and _is_a_hash(one[name] + other[name]))


def changed_meanwhile(names: list[str]) -> str:
    return f"{', '.join(names[:3])} changed between two runs of the script. Run the same command again."


# A task has no tracer, so what follows listens to Python itself.


@contextlib.contextmanager
def noting() -> Iterator[dict[str, str]]:
    """Yields {path: stamp}, which is filled in at the end. Files that only native code opens are not seen."""
    global _opened
    _listen()
    stamps = {WORKDIR: os.getcwd()}
    paths: dict[str, None] = {}
    _opened = paths
    try:
        yield stamps
    finally:
        _opened = None
    for path in paths:
        is_own = is_the_users(path) and not is_library_file(Path(path)) and "/.cache/" not in path
        if is_own and (found := stamp(path, hashed=len(stamps) < MOST_HASHED)):
            stamps[portable(path)] = found


class Modules:
    """The user's modules that this process imports from now on. Reading the source misses those imported by name."""

    def __init__(self) -> None:
        self._seen = set(sys.modules)
        self._stamps: dict[str, str] = {}

    def stamps(self) -> dict[str, str]:
        for name in sorted(set(sys.modules) - self._seen):
            self._seen.add(name)
            file = getattr(sys.modules.get(name), "__dict__", {}).get("__file__")
            if isinstance(file, str) and not is_library_file(Path(file)) and (found := stamp(os.path.abspath(file))):
                self._stamps[portable(os.path.abspath(file))] = found
        return self._stamps


def on_reading(tell: Callable[[str], None]) -> None:
    """For the rest of this process's life, `tell` gets the absolute path of each file that Python opens to read."""

    def hook(event: str, arguments: tuple) -> None:
        is_named = event == "open" and isinstance(arguments[0], str | os.PathLike)
        if is_named and arguments[2] & os.O_ACCMODE != os.O_WRONLY and not arguments[2] & os.O_TRUNC:
            with contextlib.suppress(OSError):  # It would be raised from the user's own call.
                tell(os.path.abspath(os.fsdecode(arguments[0])))

    sys.addaudithook(hook)


@functools.cache
def _listen() -> None:
    def note(path: str) -> None:
        if _opened is not None and not path.endswith(".pyc"):
            _opened[path] = None

    on_reading(note)
