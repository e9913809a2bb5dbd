"""gloo in NCCL's place."""

import inspect
import warnings
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import distributed_c10d as c10d

from sweepgrad.measure.patching import wrap
from sweepgrad.sandbox.standin.gpus import Gpus
from sweepgrad.sandbox.standin.views import show, show_wrapped

Call = Callable[..., Any]


def install(gpus: Gpus) -> None:
    asked: dict[Any, str] = {}  # for each group, the backend that the script wanted

    def new_group(original: Call, *args: Any, **kwargs: Any) -> Any:
        """Every way to make a group ends here."""
        call = inspect.signature(original).bind(*args, **kwargs)
        backend = str(call.arguments["backend"])
        if "nccl" in backend:
            gpus.use()
        if "nccl" in backend or backend == "undefined":
            call.arguments.update(backend=dist.Backend("gloo"), backend_options=None)
        call.arguments["device_id"] = None
        group, store = original(*call.args, **call.kwargs)
        if "nccl" in backend:
            asked[group] = backend
        return group, store

    def init(original: Call, *args: Any, **kwargs: Any) -> Any:
        if gpus.index(kwargs.get("device_id")) is not None:
            gpus.place(kwargs.pop("device_id"))
        return original(*args, **kwargs)

    def get_backend(original: Call, group: Any = None) -> Any:
        return asked.get(group or dist.group.WORLD) or original(group)

    def barrier(original: Call, group: Any = None, async_op: bool = False, device_ids: Any = None, **kw: Any) -> Any:
        return original(group, async_op, **kw)

    def as_nccl_does(name: str, around: Call) -> None:
        if hasattr(dist, name):
            wrap(dist, name, lambda original, *a, **k: around(original, *a, **k) if gpus.used else original(*a, **k))

    warnings.filterwarnings("ignore", "Attempted to get default timeout for nccl")
    wrap(c10d, "_new_process_group_helper", new_group)
    for module in (dist, c10d):
        wrap(module, "init_process_group", init)
        show(module, "is_nccl_available", lambda: True)
        show_wrapped(module, "get_backend", get_backend)
    wrap(dist, "barrier", barrier)
    show_wrapped(dist, "is_backend_available", lambda original, backend: backend == "nccl" or original(backend))
    if not gpus.real:
        show(torch.cuda.nccl, "version", lambda: (2, 27, 0))
    if not hasattr(dist, "ProcessGroupNCCL"):
        vars(dist)["ProcessGroupNCCL"] = type("ProcessGroupNCCL", (), {"Options": SimpleNamespace})
    for name in ("all_gather_into_tensor", "all_gather_single", "_all_gather_base"):
        as_nccl_does(name, _flattened)
    for name in ("reduce_scatter_tensor", "reduce_scatter_single", "_reduce_scatter_base"):
        as_nccl_does(name, _reduce_scatter)
    as_nccl_does("all_gather", _all_gather)
    as_nccl_does("reduce", _reduce)
    as_nccl_does("all_reduce", _all_reduce)


def _flattened(original: Call, *args: Any, **kwargs: Any) -> Any:
    """NCCL looks only at the number of elements, and gloo at the shapes too."""

    def flat(value: Any) -> Any:
        return value.view(-1) if isinstance(value, Tensor) and value.is_contiguous() else value

    return original(*map(flat, args), **{key: flat(value) for key, value in kwargs.items()})


def _reduce_scatter(original: Call, *args: Any, **kwargs: Any) -> Any:
    """NCCL's work has a future, and gloo's has none here. So it is finished first, and given one."""
    call = inspect.signature(original).bind(*args, **kwargs)
    if (factor := _factor_of(call.arguments.get("op"))) is not None:
        call.arguments.update(input=call.arguments["input"] * factor, op=dist.ReduceOp.SUM)
    work = _flattened(original, *call.args, **call.kwargs)
    if work is None:
        return None
    work.wait()
    future: torch.futures.Future[list[Tensor]] = torch.futures.Future()
    future.set_result([args[0] if args else kwargs["output"]])
    return torch._C._distributed_c10d._create_work_from_future(future)  # type: ignore[attr-defined]


def _factor_of(op: Any) -> Any:
    """Of NCCL's PREMUL_SUM, which multiplies before it sums. None for any other operation."""
    if not (isinstance(op, dist.ReduceOp) and op == dist.ReduceOp.PREMUL_SUM):
        return None
    state: Any = op.__getstate__()
    return state[1]


def _all_gather(original: Call, tensor_list: Any, tensor: Tensor, group: Any = None, async_op: bool = False) -> Any:
    """NCCL's also takes tensors of several sizes."""
    if len({part.numel() for part in tensor_list} | {tensor.numel()}) == 1:
        alike = tensor.reshape(tensor_list[0].shape) if tensor.shape != tensor_list[0].shape else tensor
        return original(tensor_list, alike, group, async_op)
    tensor_list[dist.get_rank(group)].detach().copy_(tensor.detach())
    for rank, part in zip(dist.get_process_group_ranks(group or dist.group.WORLD), tensor_list, strict=True):
        work = c10d.broadcast(part, rank, group, async_op=True)
        work.wait()
    return work if async_op else None


def _all_reduce(
    original: Call, tensor: Tensor, op: Any = dist.ReduceOp.SUM, group: Any = None, async_op: bool = False
) -> Any:
    """NCCL also averages whole numbers, and drops the remainder."""
    if (factor := _factor_of(op)) is not None:
        return original(tensor.mul_(factor), dist.ReduceOp.SUM, group, async_op)
    if op != dist.ReduceOp.AVG or tensor.is_floating_point() or tensor.is_complex():
        return original(tensor, op, group, async_op)
    work = original(tensor, dist.ReduceOp.SUM, group, True)
    work.wait()
    tensor.div_(dist.get_world_size(group), rounding_mode="trunc")
    return work if async_op else None


def _reduce(original: Call, tensor: Tensor, dst: int | None = None, *args: Any, **kwargs: Any) -> Any:
    """gloo leaves partial sums in the other ranks' tensors."""
    return original(tensor if dst in (None, dist.get_rank()) else tensor.detach().clone(), dst, *args, **kwargs)
