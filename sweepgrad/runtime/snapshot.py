"""Put a model back as it was, after a forward that was not part of its training."""

from typing import Any

import torch
from torch import Tensor, nn

from sweepgrad.runtime.batches import digest
from sweepgrad.runtime.numerics import blocks
from sweepgrad.runtime.shards import local


def plain_attributes(model: nn.Module) -> dict[tuple[str, str], Any]:
    """State that a state_dict leaves out, such as a warm-up counter: by (module's name, attribute)."""
    return {
        (name, key): value.detach() if isinstance(value, Tensor) and not value.requires_grad else value
        for name, module in model.named_modules()
        for key, value in vars(module).items()
        if isinstance(value, int | float | str) or (isinstance(value, Tensor) and not value.requires_grad)
    }


def is_dense(tensor: Tensor) -> bool:
    """Not sparse, and not an expanded view: one that can be written to."""
    return tensor.layout == torch.strided and all(
        n < 2 or s for n, s in zip(tensor.shape, tensor.stride(), strict=True)
    )


def _equal(tensor: Tensor, value: Tensor) -> bool:
    pairs = zip(blocks(tensor.detach()), blocks(value), strict=True)
    return tensor.shape == value.shape and all(torch.equal(own.cpu(), saved.to(own.dtype)) for own, saved in pairs)


class Snapshot:
    """Weights (a forward may renormalise them), buffers, and plain attributes such as counters."""

    def __init__(self, model: nn.Module, weights: bool = True, like: "Snapshot | None" = None) -> None:
        """Values that `like` holds already, in any type, are not copied again."""
        plain = [(name, m) for name, m in model.named_modules() if not isinstance(m, torch.jit.ScriptModule)]
        self.modules = [(name, module, dict(vars(module)), dict(module._buffers)) for name, module in plain]
        named = [*(model.named_parameters() if weights else ()), *model.named_buffers()]
        held = {name: value for name, _, value in like.tensors} if like else {}
        self.tensors: list[tuple[str, Tensor, Tensor]] = []
        for name, tensor in ((name, local(tensor)) for name, tensor in named if is_dense(tensor)):
            known = name in held and _equal(tensor, held[name])
            self.tensors.append((name, tensor, held[name] if known else tensor.detach().to("cpu", copy=True)))

    def restore(self) -> None:
        for _, module, attributes, buffers in self.modules:
            for live, saved in ((vars(module), attributes), (module._buffers, buffers)):
                live.clear()
                live.update(saved)
        with torch.no_grad():
            for _, tensor, value in self.tensors:
                if tensor.shape != value.shape:  # A buffer that grows, such as a cache.
                    tensor.resize_(value.shape)
                tensor.copy_(value)
                if tensor.is_leaf:
                    tensor.grad = None

    def changes(self) -> dict[str, object]:
        """The name of each thing that is not as it was, with a token of what it is now."""
        found: dict[str, object] = {name: digest(t) for name, t, value in self.tensors if not _equal(t, value)}
        for name, module, attributes, buffers in self.modules:
            before = attributes | buffers
            for key, value in (vars(module) | dict(module._buffers)).items():
                if isinstance(value, Tensor) and value is not before.get(key) and not value.requires_grad:
                    found[f"{name}.{key}".lstrip(".")] = digest(value)
                elif isinstance(value, int | float) and (
                    isinstance(before.get(key), Tensor) or value != before.get(key)
                ):
                    found[f"{name}.{key}".lstrip(".")] = value
        return found
