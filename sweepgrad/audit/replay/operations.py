"""See each call of a torch function in a replay. It serves to point at a line, and to follow inputs."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from sweepgrad.measure.track import Track
from sweepgrad.runtime.batches import tensors
from sweepgrad.runtime.shards import local

MULTIPLYING = {"mul", "mul_", "__mul__", "__rmul__", "__imul__"}
ASSIGNING = {"__iadd__", "__isub__", "__imul__", "__itruediv__", "__setitem__", "set data"}
DIVIDING = {"div", "div_", "true_divide", "__truediv__", "__itruediv__"}
RESCALING = MULTIPLYING | DIVIDING


class Operations(TorchFunctionMode):
    def __init__(self, before: Callable[[str, Any], None], after: Callable[[str, Any, Any], None]) -> None:
        super().__init__()
        self.before, self.after = before, after

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, arguments = getattr(func, "__name__", ""), (*args, *(kwargs or {}).values())
        if name == "__set__":
            name = f"set {getattr(func.__self__, '__name__', '')}"
        self.before(name, arguments)
        result = func(*args, **kwargs or {})
        self.after(name, arguments, result)
        return result


def rescaling(name: str, arguments: Sequence[Any], tracks: Sequence[Track]) -> tuple[str, float] | None:
    """("loss" or "gradient", the factor), if this call multiplies or divides one of those by a number."""
    if name not in RESCALING or len(arguments) < 2 or not isinstance(arguments[0], Tensor):
        return None
    subject, number = arguments[:2]
    if type(number) is Tensor and not number.requires_grad and number.numel() == 1 and not number.is_complex():
        number = float(number)
    if not isinstance(number, int | float) or number in (0, 1):
        return None
    factor = float(number) if name in MULTIPLYING else 1 / number
    if subject.requires_grad:
        return ("loss", factor) if subject.numel() == 1 else None
    firsts = {gradient.data_ptr() for track in tracks for gradient in track.gradients()[:1]}
    return ("gradient", factor) if not subject.is_sparse and local(subject).data_ptr() in firsts else None


def written_to(name: str, arguments: Sequence[Any]) -> int | None:
    """The address of the tensor that this call changes in place, or of the first if there are several."""
    in_place = name in ASSIGNING or (name.endswith("_") and not name.endswith("__"))
    if not in_place or name == "requires_grad_":
        return None
    found = tensors(arguments[:1])
    if not found or found[0].layout != torch.strided or found[0].is_nested:
        return None
    with contextlib.suppress(RuntimeError):  # It may have no storage.
        return local(found[0]).data_ptr()
    return None
