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
MOST_AHEAD = 4096  # batches


@dataclass
class Pass:
    iterator: Callable[[], Any]  # a weak reference
    sizes: deque[int] = field(default_factory=lambda: deque(maxlen=MOST_AHEAD))
    trains: bool = False  # It has been seen to be under way during a backward.
    has_ended: bool = False


class Examples:
    """A backward takes the oldest batch of the loader that was asked last. With no loader, the model's input counts."""

    def __init__(self, on_fetch: Callable[[], None]) -> None:
        self.on_fetch = on_fetch
        self._passes: weakref.WeakKeyDictionary[Any, Pass] = weakref.WeakKeyDictionary()
        self._latest: Pass | None = None
        self._in_the_forward = 0
        self._call = nn.Module.__call__
        wrap(_BaseDataLoaderIter, "_next_index", self._next_index)
        self._await_a_forward()

    def take(self) -> int:
        size, self._in_the_forward = self._in_the_forward, 0
        if (latest := self._latest) and not (latest.has_ended or latest.iterator() is None):
            latest.trains = True
        if latest and latest.trains:
            return latest.sizes.popleft() if latest.sizes else 0
        self._await_a_forward()  # If there was a loader, it was an evaluation's.
        return size

    def _next_index(self, original: Call, iterator: Any) -> Any:
        self.on_fetch()
        if iterator._auto_collation and iterator not in self._passes:
            self._passes[iterator] = Pass(weakref.ref(iterator))
            self._await_a_forward()
        if (current := self._passes.get(iterator)) is None:
            return original(iterator)
        self._latest, current.has_ended = current, True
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
            self._in_the_forward = next((len(one) for one in tensors([args, kwargs]) if one.dim()), 0)
            return self._call(module, *args, **kwargs)
        try:
            return self._call(module, *args, **kwargs)
        finally:
            self._await_a_forward()
