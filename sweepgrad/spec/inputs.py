"""The files that a run was seen to use: data, configs and modules. Its result stands only while they are unchanged."""

import contextlib
import functools
import hashlib
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from sweepgrad.spec.source import is_library_file

MOST_FILES = 100
MOST_MODULES = 300
HASHED_BYTES = 2**20  # A larger file is known by its size and time.
_opened: dict[str, str] | None = None  # each absolute path, with the path as it was given


@contextlib.contextmanager
def noting() -> Iterator[dict[str, str]]:
    """Yields {path: stamp}, which is filled in at the end. Files that only native code opens are not seen."""
    global _opened
    _listen()
    stamps: dict[str, str] = {}
    paths: dict[str, str] = {}
    _opened = paths
    try:
        yield stamps
    finally:
        _opened = None
    noted = 0
    for path in map(Path, paths):
        system = path.parts[1:2] in (("proc",), ("sys",), ("dev",), ("etc",), ("usr",)) or ".cache" in path.parts
        if noted < MOST_FILES and not (system or is_library_file(path)) and (found := _stamp(path)):
            # A relative path is kept too: from another working directory it may name another file.
            stamps |= dict.fromkeys([str(path), paths[str(path)]], found)
            noted += 1


class Modules:
    """The user's modules that this process imports from now on. Reading the source misses those imported by name."""

    def __init__(self) -> None:
        self._seen = set(sys.modules)
        self._stamps: dict[str, str] = {}

    def stamps(self) -> dict[str, str]:
        for name in sorted(set(sys.modules) - self._seen):
            self._seen.add(name)
            file = getattr(sys.modules.get(name), "__dict__", {}).get("__file__")
            if not isinstance(file, str) or len(self._stamps) >= MOST_MODULES or is_library_file(Path(file)):
                continue
            if found := _stamp(Path(file)):
                self._stamps[os.path.abspath(file)] = found
        return self._stamps


def stamps(paths: Iterable[Path]) -> dict[str, str]:
    return {str(path): found for path in paths if (found := _stamp(path))}


def changed(stamps: Mapping[str, str], known: dict[str, str | None]) -> bool:
    """`known` keeps what has been looked at. A file that is gone says nothing: the folder may have moved."""
    known |= {path: _stamp(Path(path)) for path in stamps if path not in known}
    return any(known[path] not in (None, stamp) for path, stamp in stamps.items())


@functools.cache
def _listen() -> None:
    def hook(event: str, arguments: tuple) -> None:
        if _opened is not None and event == "open" and isinstance(arguments[0], str | os.PathLike):
            reading = arguments[2] & os.O_ACCMODE == os.O_RDONLY
            if reading and not str(arguments[0]).endswith((".py", ".pyc")):
                _opened[os.path.abspath(arguments[0])] = os.fspath(arguments[0])

    sys.addaudithook(hook)


def _stamp(path: Path) -> str | None:
    try:
        status = path.stat()
        if not path.is_file():
            return None
        if status.st_size > HASHED_BYTES:
            return f"{status.st_size} bytes at {status.st_mtime_ns}"
        return hashlib.sha256(path.read_bytes()).hexdigest()[:16]
    except OSError:
        return None
