"""What a rank becomes when its script runs on another Python. It is started as a file, inside the rank's sandbox.

That Python is lent sweepgrad and psutil, and nothing else, so the script sees its own environment's libraries.
"""

import json
import os
import sys
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path


class Lender:
    def __init__(self, name: str, folder: str) -> None:
        self.name, self.folder = name, folder

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return PathFinder.find_spec(name, [self.folder]) if name == self.name else None


def main() -> int:
    orders = json.loads(Path(sys.argv[1]).read_text())
    sys.meta_path.insert(0, Lender("sweepgrad", str(Path(__file__).parents[2])))
    sys.meta_path.append(Lender("psutil", orders["psutil"]))  # One build serves every Python.
    from sweepgrad.jobs.rank import go_on

    return go_on(orders)


if __name__ == "__main__":
    os._exit(main())
