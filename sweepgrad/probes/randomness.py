"""Seed every generator that a model may draw from, notice a draw, or hold randomness still."""

import random
import zlib
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode


def seed_all(*parts: int | str) -> None:
    """One integer seeds as `torch.manual_seed` would; several parts name a stream of their own."""
    seed = parts[0] if len(parts) == 1 and isinstance(parts[0], int) else zlib.crc32(repr(parts).encode())
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)


def torch_state() -> int:
    state = zlib.crc32(torch.get_rng_state().numpy().tobytes())
    return zlib.crc32(torch.cuda.get_rng_state().numpy().tobytes(), state) if torch.cuda.is_initialized() else state


def state() -> tuple[int, ...]:
    """Changes when anything draws from torch, NumPy or `random`."""
    _, keys, position, *_ = np.random.get_state()
    return torch_state(), hash(random.getstate()), zlib.crc32(np.asarray(keys).tobytes()), int(position)


class Still(TorchDispatchMode):
    """Each random element becomes one typical value, so dropout and noise treat all examples alike in any batch.

    `model.eval()` would not do: it also turns off BatchNorm's batch statistics, and leaves other noise on.
    """

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        name = func.overloadpacket.__name__
        if name == "native_dropout":
            keep = 1 - args[1] if args[2] is not False and args[1] < 1 else 1
            return args[0] / keep, torch.ones_like(args[0], dtype=torch.bool)
        if "attention" in name or "rnn" in name:  # Fused kernels take dropout as an argument, forward and backward.
            names = [argument.name for argument in func._schema.arguments]
            args = [0.0 if key in ("dropout_p", "dropout") else value for key, value in zip(names, args, strict=False)]
            kwargs |= {key: 0.0 for key in ("dropout_p", "dropout") if key in kwargs}
        result = func(*args, **kwargs)
        if torch.Tag.nondeterministic_seeded in func.tags and isinstance(result, torch.Tensor):
            schema = func._schema.arguments  # An argument that has its default value is not passed.
            given = {argument.name: argument.default_value for argument in schema if argument.has_default_value()}
            given |= {argument.name: value for argument, value in zip(schema, args, strict=False)} | kwargs
            typical = _typical(name.rstrip("_").removesuffix("_like"), given)
            if typical is not None:
                result.copy_(torch.as_tensor(typical >= 0.5 if result.dtype == torch.bool else typical))
        return result


def _typical(name: str, given: dict[str, Any]) -> Any:
    if name == "bernoulli":
        return given.get("p", given["self"])
    if name in ("rand", "uniform"):
        return (given.get("from", 0.0) + given.get("to", 1.0)) / 2
    if name in ("randn", "normal"):
        return given.get("mean", 0.0) + 0.5 * given.get("std", 1.0)  # not the mean: zero noise would hide a path
    if name == "randint":
        return (given.get("low", 0) + given["high"]) // 2
    return 1.0 if name == "exponential" else None
