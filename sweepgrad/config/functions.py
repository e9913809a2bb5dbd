"""A Python function given as `task`, turned into the text that names it in a cell."""

import contextlib
import inspect
import os
import sys
import sysconfig
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from sweepgrad.config import loaded, pickling
from sweepgrad.errors import BadInput
from sweepgrad.folder.files import replacing
from sweepgrad.folder.store import Store
from sweepgrad.spec import source
from sweepgrad.spec.cell import Cell


def import_path() -> tuple[str, ...]:
    """The folders that this program imports from, besides Python's own."""
    pythons = [sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")]
    folders = dict.fromkeys(os.path.abspath(entry) for entry in sys.path if os.path.isdir(entry or "."))
    return tuple(folder for folder in folders if not any(Path(folder).is_relative_to(own) for own in pythons))


class Functions:
    """Ranks import a function from its module. One from the running script or a notebook is saved for them instead,
    because importing that script would run it again.
    """

    def __init__(self, store: Store) -> None:
        self.store = store
        self._saved: dict[str, Callable[..., Any]] = {}  # by the text that names it
        self._named: set[str] = set()
        self._files: dict[Path, bytes] = {}

    def name(self, function: Any) -> str:
        self._named.add(text := self._name(function))
        return text

    def _name(self, function: Any) -> str:
        name = getattr(function, "__qualname__", "")
        if not (inspect.isfunction(inspect.unwrap(function)) and name.isidentifier()):
            raise BadInput(
                f"task={name or type(function).__name__} is not valid: give a function that is defined with `def` at "
                "the top level of a module, a script or a notebook, and that returns a sweepgrad.Task. Its arguments "
                "go in task_args, and a decorator on it must use functools.wraps."
            )
        module = sys.modules.get(function.__module__)
        file = getattr(module, "__file__", None)
        if function.__module__ == "__main__" or not file or getattr(module, name, None) is not function:
            return self._save(function)
        in_package = "." in function.__module__ or Path(file).name == "__init__.py"
        found = source.find_module(function.__module__, import_path()) if in_package else None
        return f"{function.__module__ if found and os.path.samefile(found, file) else os.path.abspath(file)}:{name}"

    def _save(self, function: Callable[..., Any]) -> str:
        try:
            entry, files = pickling.files(function)
        except Exception as error:  # Pickling runs the code of whatever objects the function uses.
            raise BadInput(
                f"task={function.__name__} cannot be sent to the ranks: {error}. Make that object inside the function, "
                "or move the function to a module and import it."
            ) from error
        self._files |= {self.store.saved_tasks / name: content for name, content in files.items()}
        text = f"{self.store.saved_tasks / entry}:{function.__name__}"
        self._saved[text] = function
        return text

    def parameters(self, task: str) -> tuple[list[str], bool]:
        """As source.parameters, which cannot read a saved function."""
        if (function := self._saved.get(task)) is None:
            return source.parameters(task, import_path())
        if not inspect.isfunction(function):
            return [], True
        taken = inspect.signature(function, follow_wrapped=False).parameters
        return list(taken), any(parameter.kind is parameter.VAR_KEYWORD for parameter in taken.values())

    def check_arguments(self, cells: Sequence[Cell]) -> None:
        """As source.check_arguments does for a function that it can read in a file."""
        for cell in (cell for cell in cells if cell.task in self._saved):
            taken, takes_others = self.parameters(task := str(cell.task))
            if not takes_others:
                source.refuse_other_arguments(self._saved[task].__name__, taken, cell.task_args)

    def check_modules(self) -> Iterator[str]:
        """Once they are on disk: are the modules that ranks will import the ones that these functions use here?"""
        folders = import_path()
        found = (source.locate(Cell(task=text), folders) for text in self._named)
        return loaded.check({path for entry in found for path in source.own_files(entry, folders)})

    @contextlib.contextmanager
    def on_disk(self, keep: bool) -> Iterator[None]:
        """Writes the saved functions. They are removed again if the sweep is refused, or unless `keep`."""
        new_files = [path for path in self._files if not os.path.exists(path)]
        home = self.store.saved_tasks
        new_folders = [path for path in (home, *home.parents) if new_files and not os.path.exists(path)]
        try:
            if new_files:
                self.store.check_usable()
            for path in new_files:
                with replacing(path) as file:
                    file.write(self._files[path])
            yield
        except BadInput:
            keep = False
            raise
        finally:
            if not keep:
                with contextlib.suppress(OSError):
                    for path in new_files:
                        path.unlink()
                    for path in new_folders:
                        path.rmdir()
