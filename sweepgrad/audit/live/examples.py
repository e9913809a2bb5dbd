"""Count the examples of each backward, at almost no cost and with nothing that torch.compile could see."""

import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.utils.data.dataloader import _BaseDataLoaderIter

from sweepgrad.measure.patching import wrap
from sweepgrad.runtime.batches import tensors

Call = Callable[..., Any]
MOST_LOADERS = 16
MOST_AHEAD = 4096  # batches


@dataclass
class Pass:
    iterator: Callable[[], Any]  # a weak reference
    sizes: deque[int] = field(default_factory=lambda: deque(maxlen=MOST_AHEAD))
    trains: bool = False  # It has been seen to be under way during a backward.
    has_ended: bool = False


class Examples:
    """A backward takes the oldest batch of each loader that was asked for it. With none, the model's input counts."""

    def __init__(self, expected: int | None, on_fetch: Callable[[], None]) -> None:
        """The `expected` size of a micro-batch tells which axis of an input holds the examples, if not the first."""
        self.expected, self.on_fetch = expected, on_fetch
        self._passes: weakref.WeakKeyDictionary[Any, Pass] = weakref.WeakKeyDictionary()
        self._asked: list[Pass] = []  # before the latest backward, or since
        self._is_stale = False  # None has been asked since.
        self._in_the_forward = 0
        self._call = nn.Module.__call__
        wrap(_BaseDataLoaderIter, "_next_index", self._next_index)
        self._await_a_forward()

    def take(self) -> tuple[int, int]:
        """What loaders gave for this backward, and else what its model was given."""
        for one in self._asked:
            one.trains |= not (one.has_ended or one.iterator() is None)  # An evaluation's is over by now.
        size, self._in_the_forward, self._is_stale = self._in_the_forward, 0, True
        if loaded := sum(one.sizes.popleft() for one in self._asked if one.trains and one.sizes):
            return loaded, 0
        self._await_a_forward()
        return 0, size

    def _next_index(self, original: Call, iterator: Any) -> Any:
        self.on_fetch()
        if iterator._auto_collation and iterator not in self._passes:
            self._passes[iterator] = Pass(weakref.ref(iterator))
            self._await_a_forward()
        if (current := self._passes.get(iterator)) is None:
            return original(iterator)
        others = [] if self._is_stale else [one for one in self._asked if one is not current]
        self._asked, self._is_stale, current.has_ended = [*others[-MOST_LOADERS:], current], False, True
        index = original(iterator)
        current.sizes.append(len(index) if hasattr(index, "__len__") else 0)
        current.has_ended = False
        return index

    def _await_a_forward(self) -> None:
        nn.Module.__call__ = lambda module, *args, **kwargs: self._outermost(module, args, kwargs)  # type: ignore[method-assign]

    def _outermost(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        """It takes itself away before any inner module is called, and comes back unless this one trains."""
        if torch.compiler.is_compiling():
            return self._call(module, *args, **kwargs)
        nn.Module.__call__ = self._call  # type: ignore[method-assign]
        if torch.is_grad_enabled() and module.training:
            shape = next((one.shape for one in tensors([args, kwargs]) if one.dim()), (0,))
            self._in_the_forward = self.expected if self.expected and self.expected in shape[:2] else shape[0]
            return self._call(module, *args, **kwargs)
        try:
            return self._call(module, *args, **kwargs)
        finally:
            self._await_a_forward()
