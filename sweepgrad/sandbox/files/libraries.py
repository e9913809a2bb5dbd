"""The folders of installed libraries. Most of a run's calls are imports from them, and need no walk."""

import os
import site
import sys
import sysconfig

from sweepgrad.sandbox.files.view import View

NAMED = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
NAMED += [folder for folder in sys.path if folder.endswith("-packages")]  # as a cluster's modules add
FOLDERS = tuple({f"{name}/" for folder in NAMED for name in (folder, os.path.realpath(folder))})


def source_of(path: str) -> str:
    """The file that this bytecode was compiled from. Any other path is its own."""
    if path.endswith(".pyc") and "/__pycache__/" in path:
        return f"{path.rpartition('/__pycache__/')[0]}/{os.path.basename(path).partition('.')[0]}.py"
    return path


class Libraries:
    def __init__(self, view: View | None) -> None:
        self._view, self._resolved = view, {folder: os.path.realpath(folder) for folder in FOLDERS}

    def hold_unchanged(self, path: str) -> bool:
        """It lies in a library folder that the run has not changed, as `pip install` would."""
        if not path.startswith(FOLDERS) or "/../" in path:
            return False
        folder = next(folder for folder in FOLDERS if path.startswith(folder))
        return not (self._view and self._view.has_changes_in(self._resolved[folder]))
