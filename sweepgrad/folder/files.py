"""Write a file so that no reader sees half of it, and read one that may be missing or cut short."""

import contextlib
import json
import math
import os
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

Json = dict[str, Any]
TAIL_BYTES = 2**14  # that are read for the last lines of a file, which may be a log of any size


def finite(value: Any) -> Any:
    """Strict JSON has no NaN or infinity: they become null."""
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, dict):
        return {key: finite(item) for key, item in value.items()}
    return [finite(item) for item in value] if isinstance(value, list | tuple) else value


@contextlib.contextmanager
def replacing(path: Path, durable: bool = True, private: bool = False) -> Iterator[IO[bytes]]:
    """Write, then rename: a reader sees the old file or the whole new one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}")
    try:
        with open(draft, "wb", opener=lambda name, flags: os.open(name, flags, 0o600 if private else 0o666)) as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_text(path: Path, text: str, durable: bool = True, private: bool = False) -> None:
    with replacing(path, durable, private) as file:
        file.write(text.encode("utf-8", "backslashreplace"))


def write_json(path: Path, data: Json, durable: bool = True, indent: int | None = None, private: bool = False) -> None:
    write_text(path, json.dumps(finite(data), allow_nan=False, indent=indent) + "\n", durable, private)


def delete(path: Path) -> None:
    """A file or a whole folder, as far as it can, even if a script has made parts of it read-only."""
    with contextlib.suppress(OSError):
        if path.is_symlink() or not path.is_dir():
            return path.unlink()
        path.chmod(0o700)
        for child in path.iterdir():
            delete(child)
        path.rmdir()


def open_fresh(path: Path) -> IO[bytes]:
    """For a file that another node may have written.

    NFS remembers for up to a minute that a file was missing, unless its folder is opened. It remembers a file's size
    as long, unless the file is opened.
    """
    try:
        return open(path, "rb")
    except FileNotFoundError:
        open_folder(path.parent)
        return open(path, "rb")


def open_folder(folder: Path) -> None:
    """So that NFS looks at it anew."""
    try:
        os.scandir(folder).close()
    except FileNotFoundError:
        open_folder(folder.parent)
        os.scandir(folder).close()


def size(path: Path) -> int | None:
    """None for a file that is missing."""
    with contextlib.suppress(OSError), open_fresh(path) as file:
        return os.fstat(file.fileno()).st_size
    return None


def exists(path: Path) -> bool:
    return size(path) is not None


def read_json(path: Path) -> Json | None:
    """None for a file that is missing or cut short."""
    try:
        with open_fresh(path) as file:
            data = json.load(file)
    except (OSError, ValueError):
        return None
    return data if isinstance(data, dict) else None


def read_lines(path: Path) -> Iterator[str]:
    """The complete lines of a file that may be missing, or still being written."""
    with contextlib.suppress(FileNotFoundError), open_fresh(path) as file:
        yield from (line.decode() for line in file if line.endswith(b"\n"))


def tail(path: Path, lines: int = 20) -> str:
    try:
        with open_fresh(path) as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - TAIL_BYTES))
            return "\n".join(file.read().decode(errors="replace").splitlines()[-lines:])
    except OSError:
        return ""
