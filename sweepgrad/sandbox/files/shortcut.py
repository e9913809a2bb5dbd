"""Let the rank's own Python read installed libraries without stopping at the tracer.

An import makes thousands of such calls, and their stops would double its time. Safety does not rest on this
file: the kernel lets a call with the mark past only if it cannot write.
"""

import builtins
import functools
import importlib._bootstrap_external
import importlib.machinery
import os
from collections.abc import Callable
from typing import Any

from sweepgrad.sandbox.files.libraries import Libraries
from sweepgrad.sandbox.files.reads import Reads
from sweepgrad.sandbox.kernel.seccomp import PASS

Function = Callable[..., Any]


class Shortcut:
    def __init__(self, reads: Reads, libraries: Libraries) -> None:
        self.reads, self.libraries = reads, libraries

    def install(self) -> None:
        plain_stat, loader = os.stat, importlib.machinery.SourceFileLoader
        _replace(os, "stat", self._stat)
        for abilities in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
            abilities.add(os.stat)
        _replace(builtins, "open", self._open)
        vars(importlib._bootstrap_external)["_path_stat"] = functools.partial(self._stat, plain_stat)
        loader.get_data = functools.partialmethod(_get_data, self, loader.get_data)  # type: ignore[assignment]

    def applies_to(self, path: Any) -> bool:
        return type(path) is str and self.libraries.hold_unchanged(path)

    def open_marked(self, path: str, flags: int) -> int:
        self.reads.opened(path)
        return os.open(path, flags, 0o666, dir_fd=PASS)

    def _stat(self, original: Function, path: Any, **options: Any) -> os.stat_result:
        return original(path, **options | {"dir_fd": PASS}) if self.applies_to(path) else original(path, **options)

    def _open(self, original: Function, file: Any, *args: Any, **options: Any) -> Any:
        """Only for code: the tracer must see a file of certificates."""
        if len(args) < 2 and "opener" not in options and self.applies_to(file) and file.endswith(".py"):
            options["opener"] = self.open_marked
        return original(file, *args, **options)


def _replace(owner: Any, name: str, around: Function) -> None:
    """Like the built-in function that it replaces, a partial does not turn into a method when a class holds it."""
    original = getattr(owner, name)
    setattr(owner, name, functools.update_wrapper(functools.partial(around, original), original))


def _get_data(loader: Any, shortcut: Shortcut, original: Function, path: str) -> bytes:
    if not (shortcut.applies_to(path) and path.endswith(".pyc")):
        return original(loader, path)
    with open(path, "rb", opener=shortcut.open_marked) as file:
        return file.read()
