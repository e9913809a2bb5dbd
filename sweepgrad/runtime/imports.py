"""Let the user's code import its own modules, as it would in a new Python.

sweepgrad's processes start with `python -P`, so no file of the user's can stand in for a module that they need.
"""

import sys
from importlib.machinery import PathFinder

NEVER_REPLACED = ("__main__", "sweepgrad", "torch")


def put_first(folder: str) -> None:
    """From now on `import NAME` finds the folder's NAME.py, even if a library's NAME has been imported already.

    Code that has imported the library's module keeps using that one.
    """
    sys.path.insert(0, folder)
    for name, module in list(sys.modules.items()):
        loaded = getattr(module, "__spec__", None) if "." not in name and name not in NEVER_REPLACED else None
        own = PathFinder.find_spec(name, [folder]) if loaded and loaded.has_location else None
        if loaded and own and own.has_location and own.origin != loaded.origin:
            for part in [part for part in sys.modules if part.partition(".")[0] == name]:
                del sys.modules[part]
