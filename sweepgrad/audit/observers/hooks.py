"""Watch the hooks that a script puts on its parameters. They run before the recorder's, which cannot see them act."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sweepgrad.measure.patching import user_site, wrap


def watch(looking: Callable[[], bool], on_clip: Callable[[str | None], None]) -> None:
    """`on_clip` gets the line at which the hook was registered."""

    def register(original: Callable[..., Any], tensor: Tensor, hook: Callable[[Tensor], Any]) -> Any:
        if not isinstance(tensor, torch.nn.Parameter):
            return original(tensor, hook)
        site = user_site()

        def watched(gradient: Tensor) -> Any:
            result = hook(gradient)
            if result is not None and looking() and _is_clipped(result, gradient):
                on_clip(site)
            return result

        return original(tensor, torch.utils.hooks.unserializable_hook(watched))

    wrap(Tensor, "register_hook", register)


def _is_clipped(result: Tensor, gradient: Tensor) -> bool:
    """Its largest element is smaller, and no element was masked out."""
    if gradient.is_sparse or result.is_sparse or not gradient.numel():
        return False
    return bool(result.abs().max() < gradient.abs().max() and result.count_nonzero() == gradient.count_nonzero())
