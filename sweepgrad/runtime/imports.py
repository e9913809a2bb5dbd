"""Let the user's code import its own modules, as it would in a new Python.

sweepgrad's processes start with `python -P`, so no file of the user's can stand in for a module that they need.
"""

import sys
from collections.abc import Collection
from importlib.machinery import PathFinder
from pathlib import Path

NEVER_REPLACED = ("__main__", "sweepgrad", "torch")


def put_first(folder: str, imported: Collection[Path]) -> None:
    """`imported` are the user's files that their code imports. If one of these has the name of a module that is loaded
    already, it takes its place from now on. A statistics.py that merely lies in the folder replaces nothing.
    """
    sys.path.insert(0, folder)
    for name, module in list(sys.modules.items()):
        loaded = getattr(module, "__spec__", None) if "." not in name and name not in NEVER_REPLACED else None
        own = PathFinder.find_spec(name, [folder]) if loaded and loaded.has_location else None
        if loaded and own and own.origin and own.origin != loaded.origin and Path(own.origin).resolve() in imported:
            for part in [part for part in sys.modules if part.partition(".")[0] == name]:
                del sys.modules[part]
