"""CUDA's autocast and GradScaler, on a CPU."""

import functools
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sweepgrad.measure.patching import wrap
from sweepgrad.sandbox.standin.gpus import Gpus
from sweepgrad.sandbox.standin.views import show, show_wrapped

Call = Callable[..., Any]
# The operations that CUDA's autocast casts and the CPU's does not. From torch's ATen/autocast_mode.h.
IN_FP32 = """acos asin cosh sinh tan erfinv exp expm1 log log10 log1p log2 reciprocal rsqrt pow softplus logsumexp
    layer_norm native_layer_norm group_norm rms_norm norm frobenius_norm nuclear_norm linalg_vector_norm
    linalg_matrix_norm renorm cosine_similarity dist pdist softmax log_softmax sum cumsum cumprod
    upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_linear1d upsample_bilinear2d upsample_bicubic2d
    upsample_trilinear3d _upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d
    _upsample_bilinear2d_aa _upsample_bicubic2d_aa"""
IN_HALF = """convolution addmv addr mv einsum chain_matmul linalg_multi_dot lstm_cell gru_cell rnn_relu_cell
    rnn_tanh_cell"""
IN_THE_WIDEST = "addcdiv addcmul atan2 bilinear cross dot vdot index_put scatter_add tensordot"
CAST = (torch.float32, torch.float16, torch.bfloat16)


def install(gpus: Gpus) -> None:
    def query(original: Call, device_type: str = "cuda") -> Any:
        return original(gpus.place_type(device_type) if gpus.used else device_type)

    def dtype_of(device_type: str = "cuda") -> torch.dtype:
        on = gpus.used and device_type == "cuda" and torch.is_autocast_enabled("cpu")
        return torch.get_autocast_dtype("cpu" if on else device_type)

    def custom(original: Call, *args: Any, device_type: str, **kwargs: Any) -> Any:
        return original(*args, device_type=gpus.place_type(device_type), **kwargs)

    wrap(torch.autocast, "__init__", partial(_new_autocast, gpus))
    wrap(torch.amp.GradScaler, "__init__", partial(_new_scaler, gpus))
    wrap(torch.amp, "custom_fwd", custom)
    wrap(torch.amp, "custom_bwd", custom)
    show_wrapped(torch, "is_autocast_enabled", query)
    show(torch, "get_autocast_dtype", dtype_of)
    show(torch, "get_autocast_gpu_dtype", dtype_of)


def _new_autocast(
    gpus: Gpus, original: Call, context: Any, device_type: str, dtype: Any = None, *args: Any, **kwargs: Any
) -> None:
    if gpus.place_type(device_type) == device_type:
        return original(context, device_type, dtype, *args, **kwargs)
    dtype = dtype or torch.get_autocast_dtype("cpu" if torch.is_autocast_enabled("cpu") else "cuda")
    original(context, "cpu", dtype, *args, **kwargs)
    if context._enabled:
        gpus.use()
        _cast_as_cuda_does()


def _new_scaler(gpus: Gpus, original: Call, scaler: Any, device: Any = "cuda", *args: Any, **kwargs: Any) -> None:
    for_a_gpu = gpus.index(device) is not None
    original(scaler, "cpu" if for_a_gpu else device, *args, **kwargs)
    if for_a_gpu and scaler.is_enabled():
        gpus.use()


@functools.cache
def _cast_as_cuda_does() -> torch.library.Library:
    """The kernels last as long as the result does. Without them, a sum that is safe on a GPU could overflow here."""
    library, has_kernel = torch.library.Library("aten", "IMPL"), torch._C._dispatch_has_kernel_for_dispatch_key
    registered = set(torch._C._dispatch_get_all_op_names())
    for names, choose in ((IN_FP32, lambda _: torch.float32), (IN_HALF, _half), (IN_THE_WIDEST, _widest)):
        packets = [getattr(torch.ops.aten, name) for name in names.split()]
        for operation in (getattr(packet, overload) for packet in packets for overload in packet.overloads()):
            name = operation.name()
            if name in registered and has_kernel(name, "AutocastCUDA") and not has_kernel(name, "AutocastCPU"):
                library.impl(operation, partial(_run_cast, operation, choose), "AutocastCPU")
    torch.backends.mha.set_fastpath_enabled(False)  # torch does so itself, but only under CUDA's autocast.
    return library


def _half(arguments: tuple[Any, ...]) -> torch.dtype:
    return torch.get_autocast_dtype("cpu")


def _widest(arguments: tuple[Any, ...]) -> torch.dtype:
    wide = any(isinstance(value, Tensor) and value.dtype == torch.float32 for value in arguments)
    return torch.float32 if wide else _half(arguments)


def _run_cast(original: Call, choose: Call, *args: Any, **kwargs: Any) -> Any:
    def cast(value: Any) -> Any:
        if isinstance(value, list):
            return [cast(item) for item in value]
        return value.to(dtype) if isinstance(value, Tensor) and value.dtype in CAST else value

    dtype = choose(args)
    with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU)):
        return original(*(args if kwargs.get("dtype") else map(cast, args)), **kwargs)
