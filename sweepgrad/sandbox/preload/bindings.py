"""A library that ran `from torch import randn` before a rank patched that function must get the patched one."""

import gc
import itertools
import sys
import types
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

Home = tuple[Any, str]  # a module or a class, and a name in it
Setter = Callable[[Any], object]
FUNCTIONS = (types.FunctionType, types.BuiltinFunctionType, types.MethodDescriptorType)
# The stand-in shows a library other values than it shows torch and sweepgrad, and tells them apart by their files.
as_a_library: Callable[..., Any] = eval(compile("lambda get, *args: get(*args)", "/site-packages/library.py", "eval"))


@dataclass
class Binding:
    value: Any
    homes: list[Home]  # where the libraries may have taken it from, the most public first
    holders: list[Any]  # the objects in which they keep it
    owners: dict[int, Any]  # as `_owners` gives them

    def update(self) -> bool:
        """False if the value has been replaced, and the libraries cannot all be given the new one."""
        now = (as_a_library(getattr, owner, name, self.value) for owner, name in self.homes)
        new = next((value for value in now if value is not self.value), self.value)
        if new is self.value:
            return True
        setters = [list(_setters(holder, self.value, self.owners)) for holder in self.holders]
        for setter in itertools.chain(*setters):
            setter(new)
        self.holders = []
        return all(setters) or new is getattr(self.value, "__wrapped__", None)  # The recording's wrapper is idle.


def find(earlier: Collection[str], objects: list[Any]) -> list[Binding]:
    """The functions, classes and streams of the `earlier` modules to which these new objects refer."""
    functions, classes = _homes(earlier)
    modules = [getattr(sys.modules[name], "__dict__", {}) for name in sys.modules.keys() - earlier]
    # Of all tuples, only defaults and a module's own count. The others are constants, annotations and typing's caches.
    objects = [one for one in objects if type(one) is not tuple]
    owners = _owners(objects)
    holders = [one for one in objects if type(one) not in (types.FunctionType, types.FrameType)]
    # transformers keeps sys.stderr.flush, which flushes the same file whatever has taken that name since.
    holders = [one for one in holders if not (type(one) is types.BuiltinMethodType and one.__name__ == "flush")]
    holders += [owner.__defaults__ for owner in owners.values() if type(owner) is types.FunctionType]
    holders += [value for variables in modules for value in variables.values() if type(value) is tuple]
    # A class also stands among bases and in annotations, where it is never called.
    return [*_bindings(functions, holders, owners), *_bindings(classes, modules, owners)]


def _bindings(homes: dict[int, list[Home]], holders: list[Any], owners: dict[int, Any]) -> Iterator[Binding]:
    held: dict[int, list[Any]] = defaultdict(list)
    wanted = set(homes)
    for holder in holders:
        for key in wanted.intersection(map(id, gc.get_referents(holder))):
            held[key].append(holder)
    for key, some in held.items():
        by_depth = sorted(homes[key], key=lambda home: home[0].__name__.count("."))
        yield Binding(getattr(*by_depth[0]), by_depth, some, owners)


def _homes(earlier: Collection[str]) -> tuple[dict[int, list[Home]], dict[int, list[Home]]]:
    """By the id of each function or stream, and of each of torch's classes."""
    functions: dict[int, list[Home]] = defaultdict(list)
    classes: dict[int, list[Home]] = defaultdict(list)
    for module in (sys.modules.get(name) for name in earlier if _may_be_patched(name)):
        for name, value in getattr(module, "__dict__", {}).items():
            if type(value) in FUNCTIONS:
                functions[id(value)].append((module, name))
            elif issubclass(type(value), type) and module.__name__.startswith("torch"):  # type: ignore[union-attr]
                classes[id(value)].append((module, name))
    for kind in [getattr(*homes[0]) for homes in classes.values()]:
        inherited = vars(torch._C.TensorBase) if kind is torch.Tensor else {}
        for name, value in (inherited | vars(kind)).items():
            if type(value) in FUNCTIONS and id(value) not in functions:
                functions[id(value)].append((kind, name))
    for name in ("stdout", "stderr"):
        functions[id(getattr(sys, name))].append((sys, name))
    return functions, classes


def _may_be_patched(module: str) -> bool:
    """Python's own modules, and the public ones of torch and numpy."""
    package = module.partition(".")[0]
    return "._" not in module and (package in ("torch", "numpy") or package in sys.stdlib_module_names)


def _owners(objects: list[Any]) -> dict[int, Any]:
    """By the id of a function's defaults or a class's attributes, which can be changed only through their owner."""
    owners = {id(one.__defaults__): one for one in objects if type(one) is types.FunctionType and one.__defaults__}
    return owners | {id(gc.get_referents(vars(one))[0]): one for one in objects if issubclass(type(one), type)}


def _setters(holder: Any, value: Any, owners: dict[int, Any]) -> Iterator[Setter]:
    """None for a holder that cannot be changed, such as a tuple."""
    owner = owners.get(id(holder))
    if isinstance(holder, dict):
        for key in [key for key, held in dict.items(holder) if held is value]:
            yield partial(_set_in_a_class, owner, key) if owner else partial(dict.__setitem__, holder, key)
    elif type(holder) is list:
        yield from (partial(holder.__setitem__, place) for place, held in enumerate(holder) if held is value)
    elif type(holder) is set:
        yield partial(_replace_in_a_set, holder, value)
    elif type(holder) is types.CellType:
        yield partial(setattr, holder, "cell_contents")
    elif owner:
        yield partial(_set_default, owner, value)
    elif type(holder) in (partial, staticmethod):
        yield from _remade(holder, value)
    else:
        attributes = getattr(holder, "__dict__", {})
        yield from (partial(attributes.__setitem__, key) for key, held in attributes.items() if held is value)


def _set_in_a_class(kind: type, name: str, new: Any) -> None:
    type.__setattr__(kind, name, new)


def _replace_in_a_set(holder: set[Any], old: Any, new: Any) -> None:
    holder.discard(old)
    holder.add(new)


def _set_default(function: types.FunctionType, old: Any, new: Any) -> None:
    function.__defaults__ = tuple(new if default is old else default for default in function.__defaults__ or ())


def _remade(holder: Any, value: Any) -> Iterator[Setter]:
    if type(holder) is staticmethod:
        yield partial(staticmethod.__init__, holder)
    elif holder.func is value:
        yield lambda new: holder.__setstate__((new, holder.args, holder.keywords, vars(holder)))
