"""What torch.cuda and torch.accelerator tell a script."""

import collections
import contextlib
import os
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn.attention import flex_attention

from sweepgrad.measure.patching import wrap
from sweepgrad.sandbox.standin.gpus import Gpus
from sweepgrad.sandbox.standin.views import show, show_wrapped

NAME, CAPABILITY, MEMORY = "sweepgrad's stand-in for a GPU", (8, 0), 80 * 2**30
CUDA_VERSION, CUDNN_VERSION = "12.8", 91000
MODULES = (torch.cuda, torch.cuda.memory, torch.accelerator)
SET_DEVICE = ("set_device", "set_device_index", "set_device_idx")
GET_DEVICE = ("current_device", "current_device_index", "current_device_idx")
COUNTERS = [f"{peak}memory_{kind}" for peak in ("", "max_") for kind in ("allocated", "reserved", "cached")]
RESETS = ("peak_memory_stats", "accumulated_memory_stats", "max_memory_allocated", "max_memory_cached")
IDLE = ("synchronize", "empty_cache", "ipc_collect", "init", "set_stream", "set_per_process_memory_fraction")
QUERIES = ("get_device_name", "get_device_capability", "get_device_properties", "mem_get_info", "memory_stats")
TYPES = ("Float", "Double", "Half", "BFloat16", "Long", "Int", "Short", "Char", "Byte", "Bool")


def _nothing(*args: Any, **kwargs: Any) -> None:
    """Work on a CPU is done when its call returns, so there is nothing to wait for."""


class Event:
    wait = synchronize = _nothing

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.record()

    def record(self, stream: Any = None) -> None:
        self.seconds = time.perf_counter()

    def query(self) -> bool:
        return True

    def elapsed_time(self, end: "Event") -> float:
        return 1000 * (end.seconds - self.seconds)


class Stream(contextlib.nullcontext[None]):
    wait_event = wait_stream = synchronize = _nothing

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record()
        return event

    def query(self) -> bool:
        return True


class Properties:
    name, total_memory, multi_processor_count = NAME, MEMORY, 108
    major, minor = CAPABILITY


def _always(value: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: value


def _show_everywhere(values: dict[str, Any]) -> None:
    for module in MODULES:
        for name, value in values.items():
            show(module, name, value)


def _show_devices(gpus: Gpus) -> None:
    def set_device(device: Any) -> None:
        if (index := gpus.index(device)) is not None and index >= 0:
            gpus.current = gpus.latest = index
            if gpus.real:
                torch.cuda.set_device(gpus.place(index))

    @contextlib.contextmanager
    def on_device(device: Any) -> Iterator[None]:
        before = gpus.current
        set_device(device)
        try:
            yield
        finally:
            set_device(before)

    _show_everywhere(dict.fromkeys(SET_DEVICE, set_device) | dict.fromkeys(GET_DEVICE, lambda: gpus.current))
    _show_everywhere({"device_count": lambda: gpus.claimed, "device": on_device, "device_index": on_device})


def count_only(claimed: int) -> None:
    """There are more GPUs than ranks. Lightning and the Trainer would take them all, but `cuda:3` must still exist."""
    _show_everywhere({"device_count": lambda: claimed})


def share(gpus: Gpus) -> None:
    """There are GPUs, but too few."""

    def on_the_real_one(original: Callable[..., Any], device: Any = None, *args: Any, **kwargs: Any) -> Any:
        return original(gpus.place(device), *args, **kwargs)

    def set_device(original: Callable[[int], None], index: int) -> None:
        """torch also chooses a GPU by itself: from LOCAL_RANK for a device mesh, or the real one that it had before."""
        if index != gpus.current % gpus.real:
            gpus.current = gpus.latest = index
        original(index % gpus.real)

    def set_rng_state(original: Callable[..., None], new_state: torch.Tensor, device: Any = "cuda") -> None:
        original(new_state, gpus.place(device))

    def choose(original: Callable[..., None], context: Any, device: Any) -> None:
        """A stream, for one, is made under `torch.cuda.device`."""
        original(context, device if device == -1 else gpus.place(device))

    wrap(torch.cuda.device, "__init__", choose)
    _show_devices(gpus)
    wrap(torch._C, "_cuda_setDevice", set_device)
    if hasattr(torch._C, "_cuda_getCurrentRawStream"):  # Triton and bitsandbytes ask for it by the index that they see.
        wrap(torch._C, "_cuda_getCurrentRawStream", lambda original, index: original(index % gpus.real))
    for module in (torch.cuda, torch.cuda.random):  # For torch too: fork_rng passes on the script's devices.
        wrap(module, "get_rng_state", lambda original, device="cuda": original(gpus.place(device)))
        wrap(module, "set_rng_state", set_rng_state)
    streams = ("synchronize", "current_stream", "default_stream", "memory_summary")
    for name in (*COUNTERS, *QUERIES, *streams, *(f"reset_{what}" for what in RESETS)):
        show_wrapped(torch.cuda, name, on_the_real_one)


def pretend(gpus: Gpus) -> None:
    """There is none."""
    os.environ["USE_HUB_KERNELS"] = "NO"  # transformers would download CUDA kernels to replace its own layers.
    _show_devices(gpus)
    answers: dict[str, Any] = {
        **dict.fromkeys(("is_available", "is_bf16_supported", "is_tf32_supported"), True),
        **dict.fromkeys((*COUNTERS, "utilization"), 0),
        **dict.fromkeys((*IDLE, *(f"reset_{what}" for what in RESETS))),
        **dict.fromkeys(("current_stream", "default_stream", "stream"), Stream()),
        **dict.fromkeys(("mem_get_info", "get_memory_info"), (MEMORY, MEMORY)),
        "current_accelerator": torch.device("cuda"),
        "get_device_name": NAME,
        "get_device_capability": CAPABILITY,
        "get_device_properties": Properties(),
        "is_current_stream_capturing": False,
        "memory_stats": collections.defaultdict(int),
        "memory_summary": "",
    }
    _show_everywhere({name: _always(answer) for name, answer in answers.items()})
    _show_everywhere({"is_initialized": lambda: gpus.used, "Stream": Stream, "Event": Event})
    _show_everywhere({f"{kind}Tensor": getattr(torch, f"{kind}Tensor") for kind in TYPES})
    show(torch, "Stream", Stream)
    show(torch, "Event", Event)
    show_wrapped(torch, "get_device_module", lambda original, device=None: original(device or "cuda"))
    show(torch.version, "cuda", torch.version.cuda or CUDA_VERSION)
    show(torch.backends.cuda, "is_built", _always(True))
    for name, answer in (("is_available", True), ("version", CUDNN_VERSION)):
        setattr(torch.backends.cudnn, name, getattr(torch.backends.cudnn, name))  # It keeps them in an inner module.
        show(torch.backends.cudnn, name, _always(answer))
    # A script may allow only kernels that a GPU has. The plain one computes the same.
    wrap(torch._C, "_set_sdp_use_math", lambda original, enabled: original(True))
    # FlexAttention's plain backward runs on a CPU, though it is refused there.
    wrap(flex_attention, "_validate_device", _nothing)
    for name in ("range_push", "range_pop", "mark"):
        wrap(torch.cuda.nvtx, name, _nothing)
