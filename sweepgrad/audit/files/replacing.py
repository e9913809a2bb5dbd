"""Put a view's functions in place of Python's, also in the modules that hold one under a name of their own."""

import builtins
import functools
import glob
import importlib.machinery
import io
import multiprocessing.connection
import os
import sys
import tempfile
import types
from collections.abc import Callable
from typing import Any

from sweepgrad.audit.files.calls import Calls
from sweepgrad.audit.files.shared import Shared
from sweepgrad.audit.files.view import View
from sweepgrad.recorder.patching import wrap

Call = Callable[..., Any]
_searched: dict[int, types.ModuleType] = {}
_holders: list[dict[str, Any]] = []


class Replacement:
    """Like the built-in function that it replaces, it does not turn into a method when a class holds it."""

    def __init__(self, original: Call, around: Call) -> None:
        functools.update_wrapper(self, original)
        self._call = functools.partial(around, original)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)

    def __reduce__(self) -> str:
        return self.__qualname__  # type: ignore[attr-defined]


def install(view: View) -> None:
    calls = Calls(view)
    table = {getattr(os, name): around for name, around in calls.of_os().items()} | {builtins.open: calls.open}
    new = {original: Replacement(original, around) for original, around in table.items()}
    for abilities in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks, os.supports_effective_ids):
        abilities.update([new[original] for original in abilities if original in new])
    for names in modules_with_file_functions():
        _swap(names, new)
    _swap_the_rest(new)
    _replace_file_io(calls)
    _tag_temporary_names(view.shared)

    def set_variable(original: Call, name: Any, value: Any) -> None:
        original(name, value)
        view.shared.follow(os.fsdecode(name), os.fsdecode(value))

    def save_bytecode(original: Call, loader: Any, path: str, *args: Any, **kwargs: Any) -> None:
        if path.startswith(view.shared.prefixes):  # The user's modules get no __pycache__, in either tree.
            original(loader, path, *args, **kwargs)

    wrap(os, "putenv", set_variable)
    wrap(importlib.machinery.SourceFileLoader, "set_data", save_bytecode)


def modules_with_file_functions() -> list[dict[str, Any]]:
    """Their variables. A module is searched once, so a call before the ranks are forked saves each of them the time."""
    for module in list(sys.modules.values()):
        if isinstance(module, types.ModuleType) and id(module) not in _searched:
            names = object.__getattribute__(module, "__dict__")
            native = (value for value in list(names.values()) if type(value) is types.BuiltinFunctionType)
            _searched[id(module)] = module
            if any(function.__module__ in (os.name, "io", "_io") for function in native):
                _holders.append(names)
    return _holders


def _swap(names: dict[Any, Any], new: dict[Call, Replacement]) -> None:
    for name, value in list(names.items()):
        if type(value) is types.BuiltinFunctionType and value in new:
            names[name] = new[value]


def _swap_the_rest(new: dict[Call, Replacement]) -> None:
    """Where the standard library and NumPy keep such a function in a default argument, a class or a table."""
    for method in vars(tempfile._TemporaryFileCloser).values():  # type: ignore[attr-defined]
        if defaults := getattr(method, "__defaults__", None):
            method.__defaults__ = tuple(new.get(value, value) for value in defaults)
    for holder in (value for value in vars(glob).values() if isinstance(value, type)):
        for name, value in list(vars(holder).items()):
            if isinstance(value, staticmethod) and value.__func__ in new:
                setattr(holder, name, new[value.__func__])
    if source := sys.modules.get("numpy.lib._datasource"):
        _swap(source._file_openers._file_openers, new)


def _replace_file_io(calls: Calls) -> None:
    plain = io.FileIO

    class AnyFileIO(type):
        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, plain) if cls is FileIO else super().__instancecheck__(instance)

    class FileIO(io.FileIO, metaclass=AnyFileIO):  # type: ignore[metaclass]
        def __init__(self, file: Any, *args: Any, **kwargs: Any) -> None:
            calls.open(super().__init__, file, *args, **kwargs)

    io.FileIO = FileIO  # type: ignore[misc]


def _tag_temporary_names(shared: Shared) -> None:
    """By the tag, each rank knows the private files that any of them has made in the system's temporary folder."""

    def short_address(original: Call, family: str) -> Any:
        """A socket's path holds 107 characters at most, so the tag must not make it longer than it was."""
        if family != "AF_UNIX":
            return original(family)
        os.makedirs(folder := f"{shared.temporary}/{shared.tag}", 0o700, exist_ok=True)
        return tempfile.mktemp(prefix="", dir=folder)

    wrap(tempfile._RandomNameSequence, "__next__", lambda original, names: shared.tag + original(names))  # type: ignore[attr-defined]
    wrap(multiprocessing.connection, "arbitrary_address", short_address)
