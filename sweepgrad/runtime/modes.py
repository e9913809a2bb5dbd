"""Keep sweepgrad's own measuring out of torch's modes, which cost a replay two Python calls for each operation."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import ParamSpec, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import _get_current_function_mode, _pop_mode_temporarily
from torch.utils import _python_dispatch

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


@contextlib.contextmanager
def without_our_modes(keep_the_dispatch_mode: bool = False) -> Iterator[None]:
    """For code that meets tensors of any kind. A mode of the script's own stays, as does one of ours beneath it."""
    with contextlib.ExitStack() as stack:
        if _is_ours(_get_current_function_mode()):
            stack.enter_context(_pop_mode_temporarily())
        if not keep_the_dispatch_mode and _is_ours(_python_dispatch._get_current_dispatch_mode()):
            stack.enter_context(_python_dispatch._pop_mode_temporarily())
        yield


def _is_ours(mode: object) -> bool:
    return type(mode).__module__.startswith("sweepgrad.")
