"""On import, transformers reads 3,400 of its own files to list what they define. One run does that for all."""

import contextlib
import os
import pickle
import sys
import zlib
from collections.abc import Callable
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from sweepgrad.folder.files import replacing
from sweepgrad.measure.patching import wrap

MODULE, SCAN = "transformers.utils.import_utils", "create_import_structure_from_path"


class SharedScan:
    """A finder of modules, which changes that one function as its module is loaded."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._scanning = folder, False
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target) if name == MODULE else None
        if spec and spec.loader:
            wrap(spec.loader, "exec_module", self._load)
        return spec

    def _load(self, original: Callable[..., None], module: ModuleType) -> None:
        original(module)
        if hasattr(module, SCAN):  # Another release may lack it.
            wrap(module, SCAN, self._scan)

    def _scan(self, original: Callable[..., Any], path: str | Path) -> Any:
        if self._scanning:  # It calls itself for each subfolder.
            return original(path)
        file = self.folder / f"scan-{zlib.crc32(os.fsencode(path))}-{os.stat(path).st_mtime_ns}"
        with contextlib.suppress(OSError):
            return pickle.loads(file.read_bytes())
        self._scanning = True
        try:
            found = original(path)
        finally:
            self._scanning = False
        with contextlib.suppress(OSError), replacing(file, durable=False) as kept:  # Another job may clear the folder.
            pickle.dump(found, kept)
        return found
