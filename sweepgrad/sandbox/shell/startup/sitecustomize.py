"""Python imports this when it starts. It may be another Python than sweepgrad's, and is lent the package."""

import sys
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path


class Lender:
    def find_spec(self, name: str, path: object = None, target: object = None) -> "ModuleSpec | None":
        return PathFinder.find_spec(name, [str(Path(__file__).parents[4])]) if name == "sweepgrad" else None


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, Lender())
    from sweepgrad.sandbox.shell import trial

    trial.install()
