"""Facts about torch that the training step and the probes must agree on."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from sweepgrad.errors import OUT_OF_MEMORY

BLOCK = 2**20
CLIP_EPSILON = 1e-6  # clip_grad_norm_ adds this to the norm before it divides
DTYPES = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}  # autocast's, for each value of amp
PRECISIONS = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16", torch.float64: "fp64"}


def blocks(tensor: torch.Tensor) -> Sequence[torch.Tensor]:
    """Its elements in a row, a few MiB at a time: an embedding may be half of the model, too much for a temporary."""
    return tensor.flatten().split(BLOCK) if tensor.numel() > BLOCK else (tensor.flatten(),)


def out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or bool(OUT_OF_MEMORY.search(str(error)))


def _tf32_switches() -> list[Any]:
    """One for each kind of kernel. torch has had them since 2.9."""
    kernels = {"cudnn": ("conv", "rnn"), "cuda": ("matmul",), "mkldnn": ("matmul", "conv", "rnn")}
    found = (getattr(getattr(torch.backends, backend), kind, None) for backend in kernels for kind in kernels[backend])
    return [switch for switch in found if hasattr(switch, "fp32_precision")]


def _tf32_setters() -> list[tuple[Any, str]]:
    """Every way to set a switch ends in one of these."""
    names = ("cudnn_allow_tf32", "cublas_allow_tf32", "float32_matmul_precision", "fp32_precision_setter")
    modules = (type(module) for module in (torch.backends, torch.backends.cudnn))
    flags = [vars(module).get(name) for module in modules for name in ("allow_tf32", "fp32_precision")]
    places = [*((torch._C, f"_set_{name}") for name in names), *((flag, "setter") for flag in flags)]
    return [(owner, name) for owner, name in places if hasattr(owner, name)]


@contextlib.contextmanager
def without_tf32() -> Iterator[None]:
    """TF32 keeps 10 bits of its inputs, so two ways to compute one gradient differ far more than in true fp32.

    Meanwhile the user's code cannot turn it on again, which `cudnn.flags(enabled=False)` does without saying so.
    """
    switches, convolutions, products = [(s, s.fp32_precision) for s in _tf32_switches()], True, "highest"
    with contextlib.suppress(RuntimeError):
        convolutions = torch.backends.cudnn.allow_tf32
    with contextlib.suppress(RuntimeError):
        products = torch.get_float32_matmul_precision()
    # The old flags and the new ones: torch refuses to read the old ones while the two disagree.
    torch.backends.cudnn.allow_tf32 = False
    torch.set_float32_matmul_precision("highest")
    for switch, _ in switches:
        switch.fp32_precision = "ieee"
    try:
        with contextlib.ExitStack() as held:
            for owner, name in _tf32_setters():
                held.callback(setattr, owner, name, setter := getattr(owner, name))
                is_by_kernel = name == "_set_fp32_precision_setter"
                setattr(owner, name, partial(_to_true_fp32, setter) if is_by_kernel else lambda *_, **__: None)
            yield
    finally:
        torch.backends.cudnn.allow_tf32 = convolutions
        torch.set_float32_matmul_precision(products)
        for switch, precision in switches:
            switch.fp32_precision = precision


def _to_true_fp32(setter: Callable[..., None], backend: str, kind: str, *_: Any, **__: Any) -> None:
    """To restore its switches, torch first resets them by a way that cannot be held, and then sets each one."""
    if kind != "all":
        setter(backend, kind, "ieee")


def nudge(parameters: list[torch.Tensor], epsilon: float, draw: int) -> None:
    """Moves each weight about as far as rounding it to a type with this epsilon would."""
    generator = np.random.default_rng(draw)
    for parameter in parameters:
        change = torch.from_numpy(generator.random(parameter.numel(), dtype=np.float32) - 0.5).view(parameter.shape)
        parameter.data.addcmul_(parameter.data, change.to(parameter), value=epsilon)
