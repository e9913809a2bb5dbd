"""What a CUDA build has under torch._C, and NCCL. The Python code of torch.cuda and torch.distributed runs as it is."""

import ctypes
import functools
import os
import threading
import time
import types

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

FAULT = os.environ.get("MOCK_CUDA_FAULT")
WORKSPACE_BYTES = 8 * 2**20
kernels = torch.library.Library("aten", "IMPL")


def shown():
    """The numbers of the GPUs that CUDA_VISIBLE_DEVICES leaves."""
    every = ",".join(map(str, range(int(os.environ["MOCK_CUDA_GPUS"]))))
    return [int(number) for number in os.environ.get("CUDA_VISIBLE_DEVICES", every).split(",") if number]


def properties(index):
    number = shown()[index]
    return types.SimpleNamespace(
        name=os.environ.get("MOCK_CUDA_NAME", "Mock V100" if FAULT == "no_kernels" else "Mock A100"),
        major=7 if FAULT == "no_kernels" else 8,
        minor=0,
        total_memory=2**34,
        multi_processor_count=108,
        uuid=f"mock-{number}",
        pci_domain_id=0,
        pci_bus_id=0 if FAULT == "mig" else number,
        pci_device_id=0,
    )


def install(library):
    library.take_over()
    _install_the_driver(library)
    _install_the_allocator(library)
    _install_streams()
    _install_kernels()
    _install_nccl()


def _install_the_driver(library):
    started_in = ctypes.c_int.in_dll(library, "started_in")
    ctypes.c_int.in_dll(library, "without_kernels").value = FAULT == "no_kernels"
    own = [torch.Generator() for _ in range(8)]
    (ctypes.c_void_p * 9).in_dll(library, "generators")[:] = [g._cdata for g in (*own, torch.default_generator)]

    def init():
        if FAULT == "old_driver":
            raise RuntimeError("The NVIDIA driver on your system is too old (found version 12040).")
        if not library.count():
            raise RuntimeError("No CUDA GPUs are available")
        for generator in own:
            generator.seed()
        torch.cuda.default_generators = tuple(own[: library.count()])

    def set_device(index):
        torch.cuda._lazy_init()
        if index >= library.count():
            raise RuntimeError("CUDA error: invalid device ordinal")
        library.set_device(index)

    def exchange(index):
        before = library.get_device()
        if index >= 0:
            set_device(index)
        return before

    def once_started(answer):
        return lambda *_: torch.cuda._lazy_init() or answer()

    vars(torch._C).update(
        _has_cuda=True,
        _cuda_init=init,
        _cuda_getDeviceCount=lambda: library.count(),
        _cuda_getDevice=once_started(library.get_device),
        _cuda_setDevice=set_device,
        _cuda_getArchFlags=lambda: "sm_75 sm_80 sm_90",
        _cuda_getCompiledVersion=lambda: 13000,
        _cuda_synchronize=lambda: None,
        _cuda_getCurrentRawStream=lambda index: 0,
        _cuda_isCurrentStreamCapturing=once_started(bool),
    )
    vars(torch.cuda).update(
        _cudart=types.SimpleNamespace(cudaMemGetInfo=lambda index: (properties(index).total_memory,) * 2),
        _is_in_bad_fork=lambda: started_in.value not in (0, os.getpid()),
        _device_count_nvml=lambda: len(shown()),
        _get_device_properties=properties,
        _exchange_device=exchange,
        _maybe_exchange_device=exchange,
    )
    vars(torch.cuda.graphs)["_cuda_isCurrentStreamCapturing"] = torch._C._cuda_isCurrentStreamCapturing
    torch.version.cuda = "13.0"


def _install_the_allocator(library):
    allocated, peak, reserved = (
        (ctypes.c_int64 * 8).in_dll(library, name) for name in ("allocated", "peak", "reserved")
    )

    def statistics(index):
        return {
            "allocated_bytes": {"all": {"current": allocated[index], "peak": peak[index]}},
            "reserved_bytes": {"all": {"current": reserved[index], "peak": reserved[index]}},
        }

    def copy_to(storage, device, non_blocking=False):
        whole = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
        return whole.to(device, copy=True).untyped_storage()

    def resize(storage, size, on_the_host=torch.UntypedStorage.resize_):
        if not storage.is_cuda:
            return on_the_host(storage, size)
        with torch.cuda.device(storage.device):
            library.resize(ctypes.c_void_p(storage._cdata), ctypes.c_int64(size))
        return storage

    torch.UntypedStorage.resize_ = resize
    torch.storage._to, torch.UntypedStorage.clone = copy_to, lambda storage: copy_to(storage, storage.device)
    vars(torch._C).update(
        _cuda_memoryStats=statistics,
        _cuda_resetPeakMemoryStats=lambda index: peak.__setitem__(index, allocated[index]),
        _cuda_emptyCache=lambda: reserved.__setitem__(slice(None), allocated[:]),
    )


def _install_streams():
    """Work is done when its call returns."""

    class Stream(torch.Stream):
        def __new__(cls, device=None, *args, **kwargs):
            return super().__new__(cls, device="cuda" if device is None else device)

    class Event(torch.Event):
        def __new__(cls, enable_timing=False, **kwargs):
            event = super().__new__(cls, device="cuda")
            event.timed = enable_timing
            return event

        def record(self, stream=None):
            self.time = time.perf_counter()

        def elapsed_time(self, end):
            assert self.timed and end.timed
            return 1000 * (end.time - self.time)

    torch.cuda.Stream, torch.cuda.set_stream = Stream, lambda stream: None
    torch.cuda.current_stream = torch.cuda.default_stream = Stream
    torch.cuda.Event = Event
    kernels.impl("record_stream", lambda tensor, stream: None, "CUDA")


def _install_kernels():
    """TF32 keeps 10 bits of a product's inputs. cuBLAS takes a workspace for each thread that uses it."""
    workspaces = {}

    def tf32(value, switch):
        allowed = switch.fp32_precision == "tf32" and os.environ.get("NVIDIA_TF32_OVERRIDE") != "0"
        if not (allowed and isinstance(value, torch.Tensor) and value.dtype == torch.float32):
            return value
        return ((value.contiguous().view(torch.int32) + 0x1000) & -0x2000).view(torch.float32)

    def product(operation, *args, **kwargs):
        if (key := (threading.get_ident(), args[0].device)) not in workspaces:
            workspaces[key] = args[0].new_empty(WORKSPACE_BYTES, dtype=torch.uint8)
        *bias, a, b = args
        a, b = (tf32(factor, torch.backends.cuda.matmul) for factor in (a, b))
        return operation.out(*bias, a, b, **kwargs, out=a.new_empty(0))

    def convolution(operation, *args):
        on_host = [value.cpu() if isinstance(value, torch.Tensor) else value for value in args]
        results = operation(*(tf32(value, torch.backends.cudnn.conv) for value in on_host))
        return torch.utils._pytree.tree_map_only(torch.Tensor, lambda result: result.to(args[0].device), results)

    for kernel, names in ((product, ("mm", "addmm", "bmm")), (convolution, ("convolution", "convolution_backward"))):
        for name in names:
            kernels.impl(name, functools.partial(kernel, getattr(torch.ops.aten, name)), "CUDA")


def _install_nccl():
    class Nccl(dist.ProcessGroupGloo):
        """gloo, which refuses to start if some ranks must be on one card."""

        Options = type("Options", (), {})

        def __init__(self, store, rank, size, options, device=None):
            super().__init__(store, rank, size, options._timeout)
            cards = {0 if FAULT == "mig" else other % int(os.environ["MOCK_CUDA_GPUS"]) for other in range(size)}
            if len(cards) < size:
                raise dist.DistBackendError("NCCL error: Duplicate GPU detected")

    def destroy(group=None, original=dist.destroy_process_group):
        """NCCL waits for all ranks to shut down."""
        if group is None and "nccl" in dist.get_backend_config():
            print("NCCL waits for the other ranks", flush=True)
            store = c10d._get_default_store()
            store.set(f"left {dist.get_rank()}", "")
            store.wait([f"left {rank}" for rank in range(dist.get_world_size())])
        original(group)

    dist.destroy_process_group = destroy
    c10d._NCCL_AVAILABLE, c10d.ProcessGroupNCCL, dist.ProcessGroupNCCL = True, Nccl, Nccl
    c10d.ProcessGroupNCCL2 = Nccl  # what newer releases make for "nccl"
    c10d.default_pg_nccl_timeout = c10d.default_pg_timeout
    torch._C._nccl_version = lambda: 2 << 32 | 28 << 16
    torch._C._nccl_version_suffix = bytes
