"""Kernels that take half precision and sum in fp32, as a GPU's do, where the CPU's do not or are missing."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sweepgrad.runtime.randomness import HALF

# On a CPU these sum a weight's gradient in half precision, and over 8,192 rows can lose 95% of it.
BACKWARDS = (
    "native_layer_norm_backward",
    "embedding_dense_backward",
    "_embedding_bag_backward",
    "convolution_backward",
)


@functools.cache
def add() -> torch.library.Library:
    """They last as long as the result does."""
    library = torch.library.Library("aten", "IMPL")
    for name in ("mm", "bmm", "addmm", "baddbmm"):
        for overload in {"dtype", "dtype_out"}.intersection(getattr(torch.ops.aten, name).overloads()):
            if not torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}.{overload}", "CPU"):
                library.impl(f"{name}.{overload}", functools.partial(_product, getattr(torch, name)), "CPU")
    for operation in (getattr(torch.ops.aten, name).default for name in BACKWARDS):
        library.impl(operation, functools.partial(_in_fp32, operation), "BackendSelect", with_keyset=True)
    return library


def _in_fp32(operation: Any, keys: Any, *args: Any) -> Any:
    """Autograd rounds each result to its tensor's type."""
    wide = (value.float() if isinstance(value, Tensor) and value.dtype in HALF else value for value in args)
    return operation.redispatch(keys.remove(torch._C.DispatchKey.BackendSelect), *wide)


def _product(plain: Callable[..., Tensor], *args: Any, out: Tensor | None = None, **factors: Any) -> Tensor:
    *operands, dtype = args
    result = plain(*(operand.to(dtype) for operand in operands), **factors)
    return result if out is None else out.resize_(result.shape).copy_(result)
