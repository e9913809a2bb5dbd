"""Note each collective before it starts, so that the note outlives a rank that hangs or aborts in it.

Whoever calls one, DDP's reducer and functional collectives too, goes through an operator of `c10d`. Each of those gets
a kernel that writes one short line and hands the call on as it is. folder/trails.py reads the lines.
"""

import contextlib
import os
import sys
import threading
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import distributed_c10d as c10d

from sweepgrad import ledger
from sweepgrad.folder.round import Round
from sweepgrad.folder.trails import TAKEN_BACK
from sweepgrad.ledger.collectives import Collective, Leaving, Left
from sweepgrad.measure import standstill
from sweepgrad.measure.patching import wrap
from sweepgrad.measure.places import Places

Function = Callable[..., Any]
KEY = "BackendSelect"  # Every call passes it, in inference mode too, just before the backend's own kernel.
# For each operator: its kind, and the argument whose size all members must agree on.
OPERATORS = {
    "allreduce_": ("all_reduce", "tensors"),
    "allreduce_coalesced_": ("all_reduce", "tensors"),
    "reduce_": ("reduce", "tensors"),
    "broadcast_": ("broadcast", "tensors"),
    "allgather_": ("all_gather", "output_tensors"),
    "_allgather_base_": ("all_gather", "output_tensor"),
    "allgather_coalesced_": ("all_gather", "output_lists"),
    "allgather_into_tensor_coalesced_": ("all_gather", "outputs"),
    "reduce_scatter_": ("reduce_scatter", "input_tensors"),
    "_reduce_scatter_base_": ("reduce_scatter", "input_tensor"),
    "reduce_scatter_tensor_coalesced_": ("reduce_scatter", "inputs"),
    "gather_": ("gather", "input_tensors"),
    "gather_into_tensor_": ("gather", "input_tensor"),  # in newer releases
    "scatter_": ("scatter", "output_tensors"),
    "alltoall_": ("all_to_all", None),
    "alltoall_base_": ("all_to_all", None),
    "barrier": ("barrier", None),
    "monitored_barrier_": ("monitored_barrier", None),
    "send": ("send", "tensors"),
    "recv_": ("recv", "tensors"),
    "recv_any_source_": ("recv", "tensors"),
}
TALK_AT_ONCE = ("send", "recv", "monitored_barrier")  # An error of theirs may come from a peer.
UNEVEN_IN_NCCL = ("gather", "scatter")  # It makes them of sends and receives, each of its own size.
NEED_ALL_MEMBERS = ("all_reduce", "all_gather", "reduce_scatter", "barrier")  # before any member can end them
# By their number in ReduceOp. The last is a sum whose parts are scaled first.
OPERATIONS = ("SUM", "AVG", "PRODUCT", "MIN", "MAX", "BAND", "BOR", "BXOR", "SUM")
LONGEST_ERROR = 200  # characters


class Progress(NamedTuple):
    updates: int
    taken: int = 0  # batches, in this pass over the training loader
    batches: int | None = None  # its length
    stopped: bool = False  # by sweepgrad


@dataclass(frozen=True)
class Operator:
    kind: str
    sized: str | None
    names: list[str]  # of its arguments
    defaults: dict[str, Any]


class CallLog:
    """One rank's. It patches torch for good, so a process can have only one."""

    def __init__(self, round: Round, rank: int, progress: Callable[[], Progress]) -> None:
        self.round, self.rank, self.progress = round, rank, progress
        self.calls = 0
        self.callers: set[int] = set()  # the threads that have made one
        self._file = os.open(round.file("calls", rank), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        self._lock, self._places, self._pid = threading.RLock(), Places(), os.getpid()
        self._numbers: dict[tuple[object, ...], int | None] = {}  # of each Collective; None if it is not followed
        self._described = self._setup = 0
        self._ended = False
        self._library = torch.library.Library("c10d", "IMPL")
        for name, (kind, sized) in OPERATORS.items():
            if hasattr(torch.ops.c10d, name):
                self._watch(name, kind, sized)
        for module in (dist, c10d):
            wrap(module, "destroy_process_group", self._destroy)
        standstill.report(round.file("standstill", rank), self.callers, lambda: self.calls, self._flush)

    def end(self, how: Leaving) -> None:
        """A thread that is still at work after this would be waited for outside sweepgrad, and might call more."""
        if how == Leaving.ENDED:
            standstill.wait_for_distributed_threads()
        cut_off = self.progress().stopped or (how == Leaving.ENDED and standstill.threads_at_work())
        self._leave(Leaving.STOPPED if cut_off else how)
        self._flush()

    def _watch(self, name: str, kind: str, sized: str | None) -> None:
        overload = getattr(torch.ops.c10d, name).default
        arguments = overload._schema.arguments
        defaults = {argument.name: argument.default_value for argument in arguments if argument.has_default_value()}
        operator = Operator(kind, sized, [argument.name for argument in arguments], defaults)
        hand_on = _next_kernel(overload)

        def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
            number = self._note(operator, operator.defaults | dict(zip(operator.names, args, strict=False)) | kwargs)
            try:
                return hand_on(keys, *args, **kwargs)
            except Exception:
                if number is not None and kind not in TALK_AT_ONCE:
                    self._take_back(number)
                raise

        self._library.impl(name, torch.compiler.disable(kernel), KEY, with_keyset=True)

    def _note(self, operator: Operator, given: dict[str, Any]) -> int | None:
        if self._ended or os.getpid() != self._pid:
            return None
        with self._lock, torch._C.DisableTorchFunction():
            try:
                progress = self.progress()
                number = None if progress.stopped else self._number(operator, given, progress)
            except Exception:  # A call that cannot be described must still be made. Nothing is concluded after it.
                traceback.print_exc()
                self._leave(Leaving.STOPPED)
                return None
            if progress.stopped:
                self._leave(Leaving.STOPPED)
            elif number is not None:
                self._write(f"{number} {progress.updates} {progress.taken}")
                self.calls += 1
                self.callers.add(threading.get_ident())
            return number

    def _number(self, operator: Operator, given: dict[str, Any], progress: Progress) -> int | None:
        """A collective is described once, and known by its number from then on."""
        group = dist.ProcessGroup.unbox(given["process_group"])
        if group not in c10d._world.pg_group_ranks or group.size() == 1:
            return None
        tensors = _tensors(given[operator.sized or operator.names[0]])
        sized = operator.sized is not None and not tensors[0].is_sparse
        values = sum(tensor.numel() for tensor in tensors) if sized else None
        size = sum(tensor.nbytes for tensor in tensors) if sized else None
        peer = given.get("root_rank", given.get("src", given.get("dst")))
        operation = _operation(given.get("reduce_op"))
        device, dtype, tag = tensors[0].device, tensors[0].dtype, given.get("tag", 0)
        holds = operator.kind in NEED_ALL_MEMBERS and given.get("async_op") is False and _on_the_main_stream(device)
        place, handling = self._places.here(), _handling()
        key = (operator.kind, group.group_name, self._setup, id(place), values, size, dtype, device, operation, peer)
        key += (tag, holds, handling, progress.batches)  # type: ignore[assignment]
        if key in self._numbers:
            return self._numbers[key]
        if dist.get_rank() != self.rank:  # The script numbers its ranks in a way of its own.
            self._leave(Leaving.STOPPED)
            return None
        backend, members = _backend(group, device), dist.get_process_group_ranks(group)
        if backend not in ("gloo", "nccl"):
            self._numbers[key] = None
            return None
        if backend == "nccl" and operator.kind in UNEVEN_IN_NCCL:
            values = size = None
        collective = Collective(
            operator.kind,
            group.group_name,
            members,
            backend,
            self._setup,
            place,
            values=values,
            dtype=str(dtype).removeprefix("torch.") if sized else None,
            size=size,
            operation=operation,
            peer=None if peer is None else members[peer],
            tag=tag if backend == "gloo" else 0,  # NCCL ignores it.
            holds_the_gpu=holds and backend == "nccl",
            handling=handling,
            batches=progress.batches,
        )
        self._write(ledger.encode(collective))
        self._numbers[key], self._described = self._described, self._described + 1
        return self._numbers[key]

    def _destroy(self, original: Function, group: Any = None) -> Any:
        if dist.is_initialized() and group in (None, dist.group.WORLD) and dist.get_world_size() > 1:
            self._leave(Leaving.STOPPED if self.progress().stopped else Leaving.DESTROYED)
            self._setup += 1
        return original(group)

    def _leave(self, how: Leaving) -> None:
        with self._lock:
            if self._ended or os.getpid() != self._pid:
                return
            progress = self.progress()
            self._write(ledger.encode(Left(how, progress.updates, self._places.here(), _handling(), progress.batches)))
            self._ended = how != Leaving.DESTROYED

    def _take_back(self, number: int) -> None:
        """The backend refused the call, which so never started. The script may have asked only to find that out."""
        with self._lock:
            self._write(f"{TAKEN_BACK}{number}")
            self.calls -= 1

    def _write(self, line: str) -> None:
        os.write(self._file, line.encode() + b"\n")

    def _flush(self) -> None:
        """NFS shows other nodes what was written only once the file is closed."""
        with contextlib.suppress(OSError):
            os.close(os.dup(self._file))


def _operation(given: Any) -> str | None:
    """Older releases of torch do not tell."""
    return OPERATIONS[given.op()] if hasattr(given, "op") else None


def _next_kernel(overload: Any) -> Function:
    """The backend's, unless another library has put one of its own at the same key."""
    if torch._C._dispatch_has_kernel_for_dispatch_key(overload.name(), KEY):
        return torch.library.get_kernel(overload, KEY).call_boxed
    below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
    return lambda keys, *args, **kwargs: overload.redispatch(keys & below, *args, **kwargs)


def _tensors(value: Any) -> list[Tensor]:
    """A tensor, a list of them, or a list of such lists."""
    if isinstance(value, Tensor):
        return [value]
    return [tensor for some in value for tensor in some] if isinstance(value[0], list) else value


def _backend(group: dist.ProcessGroup, device: torch.device) -> str | None:
    """A group with two backends keeps an order for each."""
    pairs = (pair.split(":") for pair in c10d._world.pg_backend_config[group].split(","))
    return next((backend for kind, backend in pairs if kind == device.type), None)


def _on_the_main_stream(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.current_stream(device).stream_id == 0


def _handling() -> str | None:
    error = sys.exception()
    return (
        f"{type(error).__name__}: {error}".partition("\n")[0][:LONGEST_ERROR] if isinstance(error, Exception) else None
    )
