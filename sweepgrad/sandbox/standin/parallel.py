"""The devices that DDP, FSDP and a device mesh are given."""

import contextlib
import inspect
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch.distributed import device_mesh, fsdp
from torch.distributed.fsdp import _flat_param, _init_utils

from sweepgrad.measure.patching import wrap
from sweepgrad.sandbox.standin.gpus import Gpus

Call = Callable[..., Any]


def install(gpus: Gpus) -> None:
    wrap(torch.nn.parallel.DistributedDataParallel, "__init__", partial(_new_ddp, gpus))
    wrap(fsdp.FullyShardedDataParallel, "__init__", partial(_new_fsdp, gpus))
    if gpus.real:
        return
    wrap(device_mesh.DeviceMesh, "__init__", partial(_new_mesh, gpus))
    wrap(_init_utils, "_check_module_states_for_sync_module_states", lambda check, states: gpus.used or check(states))
    # FSDP 1 would free a tensor after its move to the CPU, where it already was, and wait for a stream that cannot.
    wrap(_flat_param.FlatParamHandle, "to_cpu", lambda *_: contextlib.nullcontext())
    torch.cpu.Stream.synchronize = lambda _: None  # type: ignore[attr-defined]
    gpus.on_first_use.append(lambda: wrap(torch.optim.Optimizer, "add_param_group", _without_capture))


def _new_ddp(
    gpus: Gpus,
    original: Call,
    ddp: Any,
    module: Any,
    device_ids: Any = None,
    output_device: Any = None,
    *a: Any,
    **k: Any,
) -> None:
    device_ids, output_device = [gpus.place(device) for device in device_ids or ()], gpus.place(output_device)
    if not gpus.real:  # DDP would move the inputs to that device, where they already are.
        device_ids, output_device = None, None
    original(ddp, module, device_ids or None, output_device, *a, **k)


def _new_fsdp(gpus: Gpus, original: Call, *args: Any, **kwargs: Any) -> None:
    call = inspect.signature(original).bind(*args, **kwargs)
    device = call.arguments.get("device_id")
    if device is not None or not gpus.real:
        call.arguments["device_id"] = gpus.place(gpus.current if device is None else device)
    original(*call.args, **call.kwargs)


def _new_mesh(gpus: Gpus, original: Call, mesh: Any, device_type: str, *args: Any, **kwargs: Any) -> None:
    original(mesh, gpus.place_type(device_type), *args, **kwargs)
    if mesh.device_type != device_type:
        gpus.use()
        _split_attention()


@cache
def _split_attention() -> None:
    """DTensor knows how a GPU's attention kernels split by example and by head, but not the CPU's."""
    from torch.distributed.tensor import Replicate, Shard
    from torch.distributed.tensor.experimental import register_sharding

    def ways(outputs: int, inputs: int, *arguments: Any, **options: Any) -> list[tuple[list[Any], list[Any]]]:
        mask = [] if options.get("attn_mask") is None else [Replicate()]
        rest = [None] * (len(arguments) - inputs) + mask
        places = [Replicate()] if mask else [Replicate(), Shard(0), Shard(1)]
        return [([place] * outputs, [place] * inputs + rest) for place in places]

    forward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
    register_sharding(forward.default)(partial(ways, 2, 3))
    register_sharding(backward.default)(partial(ways, 3, 6))


def _without_capture(original: Call, optimizer: torch.optim.Optimizer, param_group: dict[str, Any]) -> None:
    """capturable=True only makes a step fit for a CUDA graph, and refuses a CPU."""
    original(optimizer, param_group)
    if param_group.get("capturable"):
        param_group["capturable"] = False
