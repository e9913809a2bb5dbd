"""provenance.json: the code and the software that a sweep was started with."""

import importlib.metadata
import platform

from sweepgrad.folder.files import Json, read_json, write_json
from sweepgrad.folder.plan import Plan
from sweepgrad.folder.store import Store


def note(store: Store, plan: Plan) -> None:
    found = {"python": platform.python_version(), "torch": importlib.metadata.version("torch")}
    write_json(store.path / "provenance.json", found)


def read(store: Store) -> Json:
    return read_json(store.path / "provenance.json") or {}
