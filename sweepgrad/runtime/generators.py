"""Random generators of every kind (torch's, NumPy's and Python's), and finding those that an object holds."""

import gc
import itertools
import logging
import os
import pickle
import random
import sys
import sysconfig
import types
import zlib
from collections import deque
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from sweepgrad.runtime.modes import past_the_modes

GLOBAL = [random._inst, np.random.mtrand._rand]
KINDS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
NOT_ENTERED = (types.ModuleType, torch.Tensor, np.ndarray, str, bytes, int, float, types.FrameType, logging.Logger)
STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
OBSERVERS = tuple(str(Path(__file__).parents[1] / folder) + os.sep for folder in ("audit", "measure"))
MOST_OBJECTS = 50_000  # to look at in all
MOST_ITEMS = 64  # of one list, which may be a whole data set
MOST_ATTRIBUTES = 1024  # of one dict or object


def seed(generator: Any, number: int) -> None:
    if isinstance(generator, torch.Generator):
        generator.manual_seed(number)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(number).state
    else:
        generator.seed(number)


@past_the_modes
def get_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


@past_the_modes
def digest(generator: Any) -> int:
    state = get_state(generator)
    if isinstance(generator, random.Random):
        return hash(state[1])
    return zlib.crc32(state.numpy().tobytes() if isinstance(state, torch.Tensor) else pickle.dumps(state))


def held_by(*roots: Any) -> list[Any]:
    """The generators that can be reached from these objects, through attributes, containers, closures and the global
    variables that their functions name. The order is the same in every process.
    """
    known = [*GLOBAL, torch.default_generator]
    found, todo, seen = [], deque(roots), {id(generator): generator for generator in known}
    while todo and len(seen) < MOST_OBJECTS:
        thing = todo.popleft()
        if id(thing) in seen or issubclass(type(thing), NOT_ENTERED):
            continue
        seen[id(thing)] = thing
        if not issubclass(type(thing), KINDS):
            todo.extend(_parts(thing))
        elif not isinstance(thing, random.SystemRandom):
            found.append(thing)
    return found


def _parts(thing: Any) -> Iterable[Any]:
    kind = type(thing)
    if kind in (list, tuple, deque):
        return itertools.islice(thing, MOST_ITEMS)
    if kind is dict:
        return itertools.islice(thing.values(), MOST_ATTRIBUTES)
    if kind is types.FunctionType:
        if thing.__code__.co_filename.startswith(OBSERVERS):
            return [getattr(thing, "__wrapped__", None)]
        if _is_a_librarys(thing.__code__.co_filename):  # Its functions and classes would lead through all of it.
            return thing.__closure__ or ()
        named = [thing.__globals__.get(name) for name in names_in(thing.__code__)]
        return [*(thing.__closure__ or ()), thing.__defaults__, *named]
    if issubclass(kind, type):
        if _is_a_librarys(getattr(sys.modules.get(thing.__module__), "__file__", None) or ""):
            return [value for value in vars(thing).values() if issubclass(type(value), KINDS)]
        return [*vars(thing).values(), *thing.__bases__]
    return () if kind in (set, frozenset) else gc.get_referents(thing)[:MOST_ATTRIBUTES]


def _is_a_librarys(file: str) -> bool:
    return "-packages/" in file or file.startswith((STANDARD_LIBRARY, "<frozen"))


def names_in(code: types.CodeType) -> list[str]:
    inner = (constant for constant in code.co_consts if isinstance(constant, types.CodeType))
    return [*code.co_names, *(name for constant in inner for name in names_in(constant))]
