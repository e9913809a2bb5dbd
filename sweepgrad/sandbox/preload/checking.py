"""In a rank: let the script have a library that was imported ahead of it only if its own import would go alike."""

import builtins
import contextlib
import functools
import importlib
import os
import pickle
import random
import sys
from collections.abc import Callable, Iterator
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import torch

from sweepgrad.folder.files import write_json
from sweepgrad.folder.round import Heartbeat
from sweepgrad.measure.patching import wrap
from sweepgrad.sandbox.preload import loaded
from sweepgrad.sandbox.preload.loaded import STALE, Conditions, Loaded
from sweepgrad.sandbox.standin.tensors import note_on_host
from sweepgrad.spec import environment

Call = Callable[..., Any]


@contextlib.contextmanager
def of_imports(heartbeat: Heartbeat) -> Iterator[None]:
    """Around the script, once all patches are in place."""
    checking = Checking(loaded.current, heartbeat) if loaded.current else None
    try:
        yield
    finally:
        if checking:
            checking.at_the_end()


class Checking:
    def __init__(self, loaded: Loaded, heartbeat: Heartbeat) -> None:
        self.loaded, self.heartbeat = loaded, heartbeat
        self._checked: set[str] = set()
        self._searched: set[tuple[str, ...]] = set()
        self._unseeded = generators()
        self._libraries = {wanted.library for wanted in loaded.order.imports}
        self._set_by_imports: set[str] = set()  # variables
        for tensor in loaded.tensors:
            note_on_host(tensor)
        wrap(builtins, "__import__", self._import)
        wrap(importlib, "import_module", self._import_module)

    def at_the_end(self) -> None:
        """A class that is loaded on its first use would have seen what the script set after its import statement."""
        self._check_variables(self.loaded.on_use)

    def _import(
        self, original: Call, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> Any:
        if not level:
            self._on_import(name, at_the_top=locals is not None)
        return original(name, globals, locals, fromlist, level)

    def _import_module(self, original: Call, name: str, package: str | None = None) -> Any:
        self._on_import(name, at_the_top=False)
        return original(name, package)

    def _on_import(self, name: str, at_the_top: bool) -> None:
        """Each of the script's import statements for a library may be the one that would load a further part of it."""
        package = name.partition(".")[0]
        if package not in self.loaded.packages:
            return
        if package not in self._checked:
            is_first = not self._checked
            self._checked.add(package)
            self._check(self.loaded.packages[package])
            self._take_over(package, is_first)
        elif at_the_top and package in self._libraries and self._importer() not in self.loaded.packages:
            self._check_variables(self.loaded.packages[package])

    def _importer(self) -> str:
        frame = sys._getframe()
        while frame.f_back and frame.f_code.co_name != "<module>":
            frame = frame.f_back
        return str(frame.f_globals.get("__name__")).partition(".")[0]

    def _check(self, conditions: Conditions) -> None:
        if name := next(self._found_elsewhere(conditions.modules), None):
            self._give_up(conditions, f"there is another module called {name}")
        self._check_variables(conditions)
        if conditions.drew and generators() != self._unseeded:
            self._give_up(conditions, "the import draws random numbers, after the script's seed")
        for about, (question, answer) in conditions.questions.items():
            if question() != answer:
                self._give_up(conditions, f"it got another answer for {about}")

    def _found_elsewhere(self, names: set[str]) -> Iterator[str]:
        """The script's folder, or one that it has added to the path, may hold a module of that name."""
        added = [folder for folder in sys.path if folder not in self.loaded.path]
        # Each search asks the tracer about each folder, so it is made once for a name.
        unseen = {name for name in names if (name, *added) not in self._searched}
        self._searched.update((name, *added) for name in unseen)
        for name in (name for name in sorted(unseen) if PathFinder.find_spec(name, added)):
            now, then = PathFinder.find_spec(name), PathFinder.find_spec(name, self.loaded.path)
            if then is None or now is None or now.origin != then.origin:
                yield name

    def _check_variables(self, conditions: Conditions) -> None:
        expected = dict(conditions.variables)
        for file, then in conditions.walks.items():
            # Code that goes through all variables picks some by the start of their names, which its file then holds.
            changed = (name for name in then.keys() | os.environ.keys() if then.get(name) != os.environ.get(name))
            expected |= {name: then.get(name) for name in changed if name.partition("_")[0] in _text(file)}
        now = {name: os.environ.get(name) for name in expected.keys() - self._set_by_imports}
        if other := {name: value for name, value in now.items() if value != expected[name]}:
            self._give_up(conditions, f"it has another {', '.join(other)}", other)

    def _take_over(self, package: str, is_first: bool) -> None:
        """Does what the import would have done to this process."""
        conditions = self.loaded.packages[package]
        sets = {name: value for name, value in conditions.sets.items() if name not in self._set_by_imports}
        environment.set_variables(sets)
        self._set_by_imports.update(sets)
        if is_first:
            for call in self.loaded.repeated:
                call()
        if is_first or package in self._libraries:
            for binding in self.loaded.bindings:
                if not binding.update():
                    self._give_up(conditions, f"it has patched {binding.homes[0][1]}, which the library keeps")

    def _give_up(self, conditions: Conditions, why: str, variables: dict[str, str | None] | None = None) -> NoReturn:
        """Many libraries cannot be imported twice in one process, so the supervisor starts the run again."""
        note = {"library": conditions.library, "why": why, "variables": variables or {}}
        write_json(self.heartbeat.round.file(STALE, self.heartbeat.rank), note, durable=False, private=True)
        _exit(1)


_exit = os._exit  # While the script runs, os._exit only unwinds it.


def generators() -> tuple[object, ...]:
    return random.getstate(), pickle.dumps(np.random.get_state()), torch.default_generator.get_state().numpy().tobytes()


@functools.cache
def _text(file: str) -> str:
    return Path(file).read_text(errors="replace") if os.path.isfile(file) else ""
