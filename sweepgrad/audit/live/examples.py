"""Count the examples of each backward, at almost no cost and with nothing that torch.compile could see."""

import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils.data.dataloader import _BaseDataLoaderIter

from sweepgrad.measure.patching import wrap
from sweepgrad.runtime.batches import tensors

Call = Callable[..., Any]
MOST_AHEAD = 4096  # batches


class Examples:
    """A backward takes the oldest batch of the loader that was asked last. With no loader, the model's input counts."""

    def __init__(self, on_fetch: Callable[[], None]) -> None:
        self.on_fetch = on_fetch
        self._sizes: weakref.WeakKeyDictionary[Any, deque[int]] = weakref.WeakKeyDictionary()
        self._latest: deque[int] | None = None
        self._in_the_forward = 0
        self._call = nn.Module.__call__
        wrap(_BaseDataLoaderIter, "_next_index", self._next_index)
        self._await_a_forward()

    def take(self) -> int:
        if self._latest is not None:
            return self._latest.popleft() if self._latest else 0
        size, self._in_the_forward = self._in_the_forward, 0
        self._await_a_forward()
        return size

    def _next_index(self, original: Call, iterator: Any) -> Any:
        index = original(iterator)
        if isinstance(index, list):
            self._latest = self._sizes.setdefault(iterator, deque(maxlen=MOST_AHEAD))
            self._latest.append(len(index))
        self.on_fetch()
        return index

    def _await_a_forward(self) -> None:
        """The outermost module that trains takes this wrapper away again, before any inner one is called."""

        def call(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            if not torch.compiler.is_compiling() and torch.is_grad_enabled() and module.training:
                nn.Module.__call__ = self._call  # type: ignore[method-assign]
                self._in_the_forward = next((len(one) for one in tensors([args, kwargs]) if one.dim()), 0)
            return self._call(module, *args, **kwargs)

        nn.Module.__call__ = call  # type: ignore[method-assign]
