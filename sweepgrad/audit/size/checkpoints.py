"""Let a model that was made small by its own settings load the real one's checkpoint."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from sweepgrad.measure.patching import wrap
from sweepgrad.runtime.shards import local


def cut_to_fit(tell: Callable[[str], None]) -> None:
    def load(original: Callable[..., None], module: nn.Module, state: dict[str, Any], prefix: str, *args: Any) -> None:
        """Of one module's own tensors, after any subclass has renamed them."""
        own = {prefix + name: t for name, t in (module._parameters | module._buffers).items() if t is not None}
        larger = [name for name in own if name in state and _is_larger(state[name], own[name])]
        gone = [name for name in state if _is_of_a_later_block(module, name.removeprefix(prefix))]
        if larger or gone:
            tell("a corner of each tensor in its checkpoint")
        kept = {name: state[name] for name in state.keys() - gone}
        original(module, kept | {name: _corner(state[name], own[name]) for name in larger}, prefix, *args)

    wrap(nn.Module, "_load_from_state_dict", load)


def _is_of_a_later_block(module: nn.Module, name: str) -> bool:
    child = name.partition(".")[0]
    return child.isdigit() and "0" in module._modules and child not in module._modules


def _is_larger(value: Any, like: Tensor) -> bool:
    if nn.parameter.is_lazy(like) or len(shape := getattr(value, "shape", ())) != like.dim():
        return False
    return shape != like.shape and all(real >= small for real, small in zip(shape, like.shape, strict=True))


def _corner(value: Any, like: Tensor) -> Tensor:
    is_cut = isinstance(value, DTensor) and isinstance(like, DTensor)
    corner = local(value).contiguous()[tuple(map(slice, (local(like) if is_cut else like).shape))].detach().clone()
    if is_cut:
        return DTensor.from_local(corner, value.device_mesh, value.placements, shape=like.shape, stride=like.stride())
    return corner
