"""Replace a library's function once the script imports that library, if it ever does."""

import contextlib
import functools
import inspect
import sys
from collections import defaultdict
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from sweepgrad.recorder.patching import wrap

Call = Callable[..., Any]


class AfterImport:
    """A finder that finds nothing by itself."""

    def __init__(self) -> None:
        self._waiting: dict[str, list[tuple[str, Call]]] = defaultdict(list)
        self._asking: set[str] = set()
        sys.meta_path.insert(0, self)

    def replace(self, module: str, name: str, around: Call) -> None:
        """Makes `module.name(*args)` call `around(original, *args)`. The name may have dots."""
        if module in sys.modules:
            _replace(sys.modules[module], name, around)
        else:
            self._waiting[module].append((name, around))

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self._waiting or name in self._asking:
            return None
        self._asking.add(name)
        try:
            spec = next(filter(None, (finder.find_spec(name, path, target) for finder in sys.meta_path)), None)
        finally:
            self._asking.remove(name)
        if spec and spec.loader:
            wrap(spec.loader, "exec_module", self._load)
        return spec

    def _load(self, original: Call, module: ModuleType) -> None:
        original(module)
        for name, around in self._waiting.pop(module.__name__, ()):
            _replace(module, name, around)


def _replace(module: ModuleType, dotted: str, around: Call) -> None:
    *parents, name = dotted.split(".")
    with contextlib.suppress(AttributeError, TypeError):  # Another release may lack it, or forbid the change.
        owner = functools.reduce(getattr, parents, module)
        original = getattr(owner, name)
        if isinstance(original, type):
            setattr(owner, name, _stand_in_for(original, around))
            return
        static = isinstance(owner, type) and isinstance(inspect.getattr_static(owner, name), staticmethod)
        wrap(owner, name, around)
        if static:
            setattr(owner, name, staticmethod(getattr(owner, name)))


def _stand_in_for(native: type, around: Call) -> type:
    """A native class may allow neither a new __init__ nor a subclass. This one makes and accepts its instances."""

    class StandIn(type):
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            return around(native, *args, **kwargs)

        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, native)

        def __getattr__(cls, name: str) -> Any:
            return getattr(native, name)

    return StandIn(native.__name__, (), {"__doc__": native.__doc__, "__module__": native.__module__})
