"""Put a tensor on the real device wherever a script names a GPU.

Functions are wrapped one by one. A TorchFunctionMode would slow every operation, and is off in other threads and in
the backward, where checkpointing runs the script's forward again.
"""

import sys
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils import _device

from sweepgrad.measure.patching import is_the_users, wrap
from sweepgrad.sandbox.standin.gpus import Gpus
from sweepgrad.sandbox.standin.views import (
    called_from_outside,
    is_outside,
    look_alike,
    show,
    show_wrapped,
    wrap_operator,
)

Call = Callable[..., Any]
LIKE = ("empty", "zeros", "ones", "full", "rand", "randn", "randint")
OTHER_FACTORIES = ("normal", "frombuffer", "sparse_csr_tensor", "sparse_csc_tensor", *(f"{n}_like" for n in LIKE))
METHODS = ("new", "new_empty", "new_empty_strided", "new_full", "new_ones", "new_tensor", "new_zeros")
BEFORE_CUDA = 11  # torch.load tries its ways to restore a storage by number: the CPU's is 10, and CUDA's 20.
ON_GPU = "_sweepgrad_on_gpu"  # set on a storage whose place is known
# Set on a storage that torch may yet move unseen, so it decides only whose random numbers fill it.
MADE_ON_HOST = "_sweepgrad_made_on_host"


def install(gpus: Gpus) -> None:
    create = partial(_create, gpus)
    for factory in [*_device._device_constructors(), *(getattr(torch, name) for name in OTHER_FACTORIES)]:
        for owner, name in ((torch, factory.__name__), (torch.fft, factory.__name__.removeprefix("fft_"))):
            if vars(owner).get(name) is factory:
                wrap_operator(owner, name, create)
    for name in METHODS:
        wrap(Tensor, name, create)
    wrap(Tensor, "to", partial(_to, gpus))
    wrap(Tensor, "cuda", partial(_cuda, gpus))
    wrap(torch._C._nn, "_parse_to", partial(_parse_to, gpus))
    wrap(_device.DeviceContext, "__init__", partial(_new_default, gpus))
    show_wrapped(torch, "get_default_device", lambda original: _default_gpu() or original())
    for storage in (torch.UntypedStorage, torch.TypedStorage):
        wrap(storage, "cuda", partial(_move_storage, gpus))
    torch.serialization.register_package(BEFORE_CUDA, lambda _: None, partial(_restore, gpus))
    show(torch, "Generator", look_alike(torch.Generator, lambda device="cpu": torch.Generator(gpus.place(device))))
    gpus.on_first_use.append(partial(_claim_tensors, gpus))


def install_for_cpus(gpus: Gpus) -> None:
    show(torch, "device", look_alike(torch.device, _new_device), to=is_the_users)
    wrap(Tensor, "pin_memory", lambda _, tensor, *args, **kwargs: tensor)
    wrap(Tensor, "record_stream", lambda *_: None)
    wrap(Tensor, "type", partial(_with_type_name, gpus))
    wrap(torch, "set_default_tensor_type", partial(_with_type_name, gpus))
    warnings.filterwarnings("ignore", "'pin_memory' argument is set as true")


def _new_device(*args: Any, **kwargs: Any) -> torch.device:
    return torch.device("cuda", args[0]) if args and type(args[0]) is int else torch.device(*args, **kwargs)


def _create(gpus: Gpus, original: Call, *args: Any, **kwargs: Any) -> Any:
    if "pin_memory" in kwargs and not gpus.real:
        kwargs["pin_memory"] = False
    device = kwargs.get("device")
    if gpus.index(device) is not None:
        return _mark(original(*args, **kwargs | {"device": gpus.place(device)}), on_gpu=True)
    result = original(*args, **kwargs)
    if gpus.real or (args and args[0] is result):
        return result
    like = first_tensor(args, kwargs)
    by_default = device is None and like is None and not _default_gpu()
    if (by_default or _is_the_host(device)) and called_from_outside():
        return _mark(result, on_gpu=False)
    on_host = by_default or (device is None and like is not None and not draws_on_a_gpu(like))
    if on_host and (storage := _storage(result)) is not None:
        setattr(storage, MADE_ON_HOST, True)
    return result


def first_tensor(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    return next((value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)), None)


def _new_default(gpus: Gpus, original: Call, mode: Any, device: Any) -> None:
    """Behind `with torch.device(...)` and set_default_device."""
    original(mode, gpus.place(device))
    mode.gpu = None if (index := gpus.index(device)) is None else torch.device("cuda", index)


def _default_gpu() -> torch.device | None:
    modes = reversed(torch.overrides._get_current_function_mode_stack())
    return next((vars(mode)["gpu"] for mode in modes if isinstance(mode, _device.DeviceContext)), None)


def _is_the_host(device: Any) -> bool:
    return isinstance(device, str | torch.device) and str(device) == "cpu"


def _parse_to(gpus: Gpus, original: Call, *args: Any, **kwargs: Any) -> Any:
    """Module.to reads its arguments with this, and then calls Tensor.to."""
    if args and type(args[0]) is int:
        args = (_new_device(args[0]), *args[1:])
    if type(kwargs.get("device")) is int:
        kwargs["device"] = _new_device(kwargs["device"])
    return original(*args, **kwargs)


def _to(gpus: Gpus, original: Call, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    device = kwargs.get("device", args[0] if args else None)
    if gpus.index(device) is None:
        result = original(tensor, *args, **kwargs)
        to_host = gpus.used and not gpus.real and _is_the_host(device)
        return _on_host(tensor, result) if to_host and called_from_outside() else result
    if "device" in kwargs:
        kwargs["device"] = gpus.place(device)
    else:
        args = (gpus.place(device), *args[1:])
    result = original(tensor, *args, **kwargs)
    if result is tensor and not gpus.real and _must_be_copied(tensor):
        result = original(tensor, copy=True)
    return _mark(result, on_gpu=True)


def _cuda(gpus: Gpus, _: Call, tensor: Tensor, device: Any = None, non_blocking: bool = False, **kwargs: Any) -> Any:
    return tensor.to(gpus.current if device is None else device, non_blocking=non_blocking, **kwargs)


def _move_storage(gpus: Gpus, original: Call, storage: Any, device: Any = None, *args: Any, **kwargs: Any) -> Any:
    placed = gpus.place(gpus.current if device is None else device)
    if gpus.real:
        return original(storage, placed.index, *args, **kwargs)
    setattr(storage, ON_GPU, True)
    return storage


def _restore(gpus: Gpus, storage: Any, location: str) -> Any:
    return None if gpus.index(location) is None else storage.cuda(location)


def _with_type_name(gpus: Gpus, original: Call, *args: Any, **kwargs: Any) -> Any:
    if any(isinstance(value, str) and value.startswith("torch.cuda.") for value in args):
        gpus.use()
        args = tuple(value.replace(".cuda", "") if isinstance(value, str) else value for value in args)
    return original(*args, **kwargs)


def _storage(tensor: Any) -> Any:
    """None for a sparse tensor, a subclass or one inside vmap."""
    plain = type(tensor) in (Tensor, torch.nn.Parameter)
    with torch._C.DisableTorchFunction():
        return tensor.untyped_storage() if plain and torch._C._has_storage(tensor) else None


def _mark(tensor: Any, on_gpu: bool) -> Any:
    if (storage := _storage(tensor)) is not None:
        setattr(storage, ON_GPU, on_gpu)
    return tensor


def note_on_host(tensor: Tensor) -> None:
    """For one that was made before the stand-in was installed."""
    _mark(tensor, on_gpu=False)


def _is_on_gpu(tensor: Tensor) -> bool | None:
    """None if it is not known, as for the result of an operation."""
    storage = _storage(tensor)
    return None if storage is None else getattr(storage, ON_GPU, None if storage.resizable() else False)


def says_it_is_on_a_gpu(tensor: Tensor) -> bool:
    return tensor.is_cpu and _is_on_gpu(tensor) is not False


def draws_on_a_gpu(tensor: Tensor) -> bool:
    known = _is_on_gpu(tensor)
    return tensor.is_cpu and (not hasattr(_storage(tensor), MADE_ON_HOST) if known is None else known)


def _must_be_copied(tensor: Tensor) -> bool:
    """A move to a GPU copies, so that changing a batch in place spares the data set that it is a slice of."""
    if tensor.requires_grad or isinstance(tensor, torch.nn.Parameter) or (storage := _storage(tensor)) is None:
        return False
    on_gpu = _is_on_gpu(tensor)
    return storage.nbytes() > tensor.nbytes if on_gpu is None else not on_gpu


def _on_host(tensor: Tensor, result: Tensor) -> Tensor:
    """A move from a GPU copies too: the weights' copy on the host must not follow them."""
    if result is tensor and _is_on_gpu(tensor) is not False:
        result = tensor.clone()
    return _mark(result, on_gpu=False)


def _claim_tensors(gpus: Gpus) -> None:
    """From now on a tensor says that it is on the rank's GPU, unless it is known to be somewhere else.

    Otherwise `if x.is_cuda` and `device.type == "cuda"` would drop the script's scaler or autocast without a word.
    """

    def is_there(tensor: Tensor) -> bool:
        if gpus.real:
            return tensor.is_cuda and tensor.device.index == gpus.latest % gpus.real
        return says_it_is_on_a_gpu(tensor)

    def claim(name: str, value: Callable[[], Any]) -> None:
        true = getattr(torch._C.TensorBase, name).__get__

        def get(tensor: Tensor) -> Any:
            outside = is_outside(sys._getframe(1).f_code.co_filename)
            return value() if outside and is_there(tensor) else true(tensor)

        setattr(Tensor, name, property(get))

    def cpu(original: Call, tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        result: Tensor = original(tensor, *args, **kwargs)
        return _on_host(tensor, result) if called_from_outside() else result

    def get_device(original: Call, tensor: Tensor) -> Any:
        return gpus.latest if called_from_outside() and is_there(tensor) else original(tensor)

    claim("device", lambda: torch.device("cuda", gpus.latest))
    wrap(Tensor, "get_device", get_device)
    if not gpus.real:
        claim("is_cuda", lambda: True)
        claim("is_cpu", lambda: False)
        wrap(Tensor, "cpu", cpu)
