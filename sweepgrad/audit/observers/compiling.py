"""Run what a script compiles as plain Python, since no observer can see into a compiled graph."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch

from sweepgrad.measure.patching import wrap
from sweepgrad.runtime.modes import without_our_modes

Call = Callable[..., Any]
# These compile inside themselves, to find the tensors that a function captures. Uncompiled, those get no gradient.
TORCHS_OWN = ("torch.nn.attention.", "torch._higher_order_ops.")


def watch(on_use: Callable[[], None]) -> None:
    """torch.compile still returns its usual wrapper, as scripts look for `_orig_mod`."""
    turn_off = functools.cache(lambda: torch.compiler.set_stance("force_eager"))

    def compile(original: Call, model: Any = None, **options: Any) -> Any:
        if sys._getframe(2).f_globals.get("__name__", "").startswith(TORCHS_OWN):
            return functools.partial(_really_compiled, original(model, **options))
        turn_off()
        if model is None:
            return lambda model: compile(original, model, **options)
        if options.get("disable"):
            return original(model, **options)
        if isinstance(model, torch.nn.Module):
            on_use()
            return original(model, **options)

        @functools.wraps(model)
        def used(*args: Any, **kwargs: Any) -> Any:  # Libraries compile functions that the script never calls.
            on_use()
            return model(*args, **kwargs)

        return original(used, **options)

    wrap(torch, "compile", compile)


def _really_compiled(compiled: Call, *args: Any, **kwargs: Any) -> Any:
    with torch.compiler.set_stance("default"), without_our_modes():
        return compiled(*args, **kwargs)
