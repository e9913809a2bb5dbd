"""Keep sweepgrad's own measuring out of torch's modes, which cost a replay two Python calls for each operation."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch
from torch import Tensor, nn

P = ParamSpec("P")
T = TypeVar("T")


def past_the_modes(measure: Callable[P, T]) -> Callable[P, T]:
    """For a function that draws nothing, and is given each tensor that it reads as a positional argument."""

    @functools.wraps(measure)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
        if any(isinstance(value, Tensor) and type(value) not in (Tensor, nn.Parameter) for value in args):
            return measure(*args, **kwargs)  # A subclass works through the same hooks as a mode.
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            return measure(*args, **kwargs)

    return wrapper
