"""A function that no other process can import, such as one from a notebook, as files that ranks can load."""

import functools
import hashlib
import io
import re
import sys
from collections.abc import Callable
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle

LOADER = '''\
"""{name}() as it was when sweepgrad.run() was given it. The function is in the .pkl file beside this one."""

import pickle
from pathlib import Path

{name} = pickle.loads(Path(__file__).with_suffix(".pkl").read_bytes())


def _modules_that_it_uses():
    """Never called. sweepgrad reads these lines, to notice an edit to one of your own modules."""
{imports}
'''
CACHED_FUNCTION = type(functools.cache(len))


def files(function: Callable[..., Any]) -> tuple[str, dict[str, bytes]]:
    """The name of a task file that defines the function, and the contents of that file and its pickle, by name."""
    digest = _Digest(function)
    stem = f"saved_{hashlib.sha256(digest.stream.getbuffer()).hexdigest()[:16]}"
    names = sorted(name for name in digest.modules - {"__main__"} if all(map(str.isidentifier, name.split("."))))
    loader = LOADER.format(name=function.__name__, imports="".join(f"    import {name}\n" for name in names).rstrip())
    return f"{stem}.py", {f"{stem}.pkl": _Pickle(function).stream.getvalue(), f"{stem}.py": loader.encode()}


class _Pickle(cloudpickle.Pickler):
    def __init__(self, function: Callable[..., Any]) -> None:
        self.stream = io.BytesIO()
        super().__init__(self.stream)
        self.dump(function)

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, CACHED_FUNCTION) and obj.__module__ == "__main__":  # cloudpickle would save only its name.
            return functools.lru_cache(**obj.cache_parameters()), (obj.__wrapped__,)
        return super().reducer_override(obj)


class _Digest(_Pickle):
    """Holds all that the function's behaviour depends on, and leaves out what changes from one process to the next.

    So the same function gets the same file name again, and its finished cells are kept. If something unsteady is left
    in, the only cost is that they run again.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self.modules: set[str] = set()
        super().__init__(function)

    def reducer_override(self, obj: Any) -> Any:
        torch = sys.modules.get("torch")
        if isinstance(obj, ModuleType):
            self.modules.add(obj.__name__)
        elif isinstance(obj, type | FunctionType | CACHED_FUNCTION):
            self.modules.add(str(obj.__module__))
        elif isinstance(obj, CodeType):  # A notebook names each cell's file after its kernel.
            return self.dispatch_table[CodeType](obj.replace(co_filename="", co_firstlineno=1))
        elif torch and isinstance(obj, torch.TypedStorage | torch.UntypedStorage):  # Its pickle holds its address.
            typed = isinstance(obj, torch.TypedStorage)
            data = torch.empty(0, dtype=torch.uint8).set_((obj._untyped_storage if typed else obj).cpu()).numpy()
            return str, (f"{obj.dtype if typed else ''} {hashlib.sha256(data).hexdigest()}",)
        reduced = super().reducer_override(obj)
        if isinstance(obj, type) and reduced is not NotImplemented:  # cloudpickle gives each class a random id.
            make, arguments, *rest = reduced
            return make, tuple(item for item in arguments if not _is_an_id(item)), *rest
        return reduced


def _is_an_id(item: object) -> bool:
    return isinstance(item, str) and bool(re.fullmatch("[0-9a-f]{32}", item))
