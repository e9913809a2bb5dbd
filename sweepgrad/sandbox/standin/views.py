"""Show the script and its libraries one value of an attribute, while torch and sweepgrad keep seeing the true one."""

import functools
import importlib
import os
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch.jit import _builtins

from sweepgrad.measure.patching import wrap

INSIDE: tuple[str, ...] = (str(Path(torch.__file__).parent) + os.sep, str(Path(__file__).parents[2]) + os.sep)
WRAPPERS = (str(Path(__file__).parent) + os.sep, wrap.__code__.co_filename)


def is_outside(file: str) -> bool:
    return not file.startswith(INSIDE)


def show_the_truth_to(package: ModuleType) -> None:
    global INSIDE
    INSIDE += (package.__path__[0] + os.sep,)


def calling_file() -> str:
    """Of a function that was installed with `wrap`, however many other wrappers lie around it."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(WRAPPERS):
        frame = frame.f_back
    return frame.f_code.co_filename


def called_from_outside() -> bool:
    return is_outside(calling_file())


def wrap_operator(module: ModuleType, name: str, around: Callable[..., Any]) -> None:
    """As `wrap`, for one of torch's native functions, which TorchScript and pickle must still recognise."""
    operator = _builtins._find_builtin(getattr(module, name))
    wrap(module, name, around)
    wrapper = getattr(module, name)
    wrapper.__module__, wrapper.__qualname__ = module.__name__, name
    if operator:
        _builtins._register_builtin(wrapper, operator)


def show(module: ModuleType, name: str, value: Any, to: Callable[[str], bool] = is_outside) -> None:
    """`to` picks the files that see the value. A name that this version of torch lacks is left out."""
    if name not in vars(module):
        return

    def get(_: ModuleType) -> Any:
        return value if to(sys._getframe(1).f_code.co_filename) else vars(module)[name]

    def replace(_: ModuleType, new: Any) -> None:
        nonlocal value
        if to(sys._getframe(1).f_code.co_filename):
            value = new
        else:
            vars(module)[name] = new

    if type(module).__module__ != __name__:
        by_name = {"__module__": __name__, "__reduce__": lambda _: (importlib.import_module, (module.__name__,))}
        module.__class__ = type("module", (type(module),), by_name)
    setattr(type(module), name, property(get, replace))


def show_wrapped(module: ModuleType, name: str, around: Callable[..., Any]) -> None:
    """As `wrap`, for callers outside torch."""
    if original := vars(module).get(name):
        wrapper = functools.wraps(original)(lambda *args, **kwargs: around(original, *args, **kwargs))
        wrapper.__module__, wrapper.__qualname__ = module.__name__, name
        wrapper.__prepare_scriptable__ = lambda: original  # type: ignore[attr-defined]
        show(module, name, wrapper)


def look_alike(kind: type, build: Callable[..., Any]) -> type:
    """For a class that cannot be patched. Calling the result calls `build`, and in all else it passes for `kind`."""
    methods = {
        "__call__": lambda _, *args, **kwargs: build(*args, **kwargs),
        "__instancecheck__": lambda _, thing: isinstance(thing, kind),
        "__subclasscheck__": lambda _, other: issubclass(other, kind),
        "__getattr__": lambda _, name: getattr(kind, name),
        "__eq__": lambda self, other: other is self or other is kind,
        "__hash__": lambda _: hash(kind),
    }
    alike: type = type("type", (type,), methods)(kind.__name__, (), {"__module__": "torch"})
    return alike
