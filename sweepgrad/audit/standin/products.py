"""Matrix products with an `out_dtype`, which torch has for GPUs alone."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


@functools.cache
def add_kernels() -> torch.library.Library:
    """They last as long as the result does."""
    library = torch.library.Library("aten", "IMPL")
    for name in ("mm", "bmm", "addmm", "baddbmm"):
        for overload in {"dtype", "dtype_out"}.intersection(getattr(torch.ops.aten, name).overloads()):
            if not torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}.{overload}", "CPU"):
                library.impl(f"{name}.{overload}", functools.partial(_product, getattr(torch, name)), "CPU")
    return library


def _product(plain: Callable[..., Tensor], *args: Any, out: Tensor | None = None, **factors: Any) -> Tensor:
    *operands, dtype = args
    result = plain(*(operand.to(dtype) for operand in operands), **factors)
    return result if out is None else out.resize_(result.shape).copy_(result)
