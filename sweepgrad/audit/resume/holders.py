"""Find the modules and the copies of the weights that a script's variables lead to, under names that last a restart.

A replay finds a copy by its being equal to the first weights. After a resume it no longer is.
"""

import itertools
import logging
import sys
import traceback
import types
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset

from sweepgrad.measure.patching import is_the_users, users_frames
from sweepgrad.measure.trace import plain_name

DEEPEST = 4  # as in trainer.callback_handler.callbacks[2].shadow
MOST_OBJECTS, MOST_ITEMS, MOST_ATTRIBUTES = 2000, 16, 256
PLAIN = (str, bytes, int, float, type(None), type, types.ModuleType, types.FunctionType, types.MethodType)
NOT_ENTERED = (*PLAIN, Tensor, Optimizer, DataLoader, Dataset, logging.Logger)
OF_EVERY_MODULE = frozenset(vars(nn.Module()))


def variables() -> dict[str, Any]:
    """Those of the user's running functions and their modules."""
    found: dict[str, Any] = {}
    for frame in users_frames():
        found = frame.f_globals | dict(frame.f_locals) | found
    return {name: found[name] for name in sorted(found) if not name.startswith("__")}


def _trainers() -> dict[str, Any]:
    """The objects whose methods run a library's loop. No variable of the script's need hold them."""
    found = {}
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name in ("train", "fit") and not is_the_users(frame.f_code.co_filename):
            found[type(frame.f_locals.get("self")).__name__] = frame.f_locals.get("self")
    return found


def holders(shapes: Counter[tuple[int, ...]]) -> dict[str, Any]:
    """Modules, and lists or dicts with a tensor for most of these `shapes`. One that has two names comes twice."""
    found: dict[str, Any] = {}
    entered: set[int] = set()
    todo = deque((name, thing, 0) for name, thing in (variables() | _trainers()).items())
    while todo and len(entered) < MOST_OBJECTS:
        name, thing, depth = todo.popleft()
        if issubclass(type(thing), NOT_ENTERED):
            continue
        if issubclass(type(thing), nn.Module) or _is_a_copy(thing, shapes):
            found[name] = thing
        if id(thing) not in entered and depth < DEEPEST:
            entered.add(id(thing))
            todo.extend((name + key, part, depth + 1) for key, part in _parts(thing))
    return found


def _parts(thing: Any) -> Iterable[tuple[str, Any]]:
    if type(thing) in (list, tuple):
        return [(f"[{place}]", part) for place, part in enumerate(thing[:MOST_ITEMS])]
    if issubclass(type(thing), dict):
        items = itertools.islice(dict.items(thing), MOST_ITEMS)
        return [(f"[{key!r}]", part) for key, part in items if type(key) in (str, int)]
    try:
        attributes = object.__getattribute__(thing, "__dict__")
    except AttributeError:
        return []
    own = itertools.islice(attributes.items(), MOST_ATTRIBUTES)
    if issubclass(type(thing), nn.Module):
        return [(f".{key}", part) for key, part in own if key not in OF_EVERY_MODULE]
    return [(f".{key}", part) for key, part in own]


def _values(holder: Any) -> Iterable[Any]:
    return dict.values(holder) if issubclass(type(holder), dict) else holder


def _is_a_copy(thing: Any, shapes: Counter[tuple[int, ...]]) -> bool:
    if not (type(thing) in (list, tuple) or issubclass(type(thing), dict)):
        return False
    if not thing or not issubclass(type(next(iter(_values(thing)))), Tensor):
        return False
    tensors = (t for t in itertools.islice(_values(thing), 4 * shapes.total() + MOST_ITEMS) if isinstance(t, Tensor))
    own = Counter(tuple(t.shape) for t in tensors if t.is_floating_point() and not (t.is_nested or is_lazy(t)))
    return 2 * (own & shapes).total() > shapes.total()


def tensors_of(holder: Any) -> Iterator[tuple[str, Tensor, bool]]:
    """With its name, and whether it is a buffer. A buffer that is not for the state_dict is left out."""
    if not isinstance(holder, nn.Module):
        keys = list(holder) if isinstance(holder, dict) else []
        for place, tensor in enumerate(_values(holder)):
            if isinstance(tensor, Tensor):
                yield keys[place] if keys and isinstance(keys[place], str) else str(place), tensor, False
        return
    yield from ((plain_name(name), parameter, False) for name, parameter in holder.named_parameters())
    for prefix, module in holder.named_modules():
        for name, buffer in module.named_buffers(prefix, recurse=False):
            if name.rpartition(".")[2] not in getattr(module, "_non_persistent_buffers_set", ()):
                yield plain_name(name), buffer, True
