"""Tell the errors that come from having no GPU from those that the script would meet on its own hardware too."""

import re
import traceback
from pathlib import Path
from types import ModuleType

import torch

from sweepgrad.measure.patching import is_the_users
from sweepgrad.runtime.numerics import out_of_memory
from sweepgrad.sandbox.standin.gpus import Gpus

GPU_PACKAGES = (
    r"triton|flash[-_ ]?att(ention|n)\w*|bitsandbytes|apex|xformers|deepspeed|transformer_engine|cupy|pynvml"
    r"|liger_kernel|mamba_ssm|causal_conv1d|nvidia|vllm|amp_C|fused_\w+_cuda"
)
GPU_WORDS = r"cuda|cudnn|cublas|nccl|nvcc|nvml|nvtx|gloo|gpus?|accelerator device|hub kernels"
NAMES_A_PACKAGE = re.compile(rf"(?<![a-z])({GPU_PACKAGES})(?![a-z])", re.IGNORECASE)
NEEDS_A_GPU = re.compile(
    rf"(?<![a-z])({GPU_WORDS}|{GPU_PACKAGES})(?![a-z])|ProcessGroup(Gloo|NCCL)|libcuda|dummy base class"
    r"|'CPU' backend|\b(on|for) (the )?CPU\b|not implemented for '(Half|BFloat16|Float8\w*)'|mixed dtype \(CPU\)"
    r"|primitive descriptor",
    re.IGNORECASE,
)
IN_A_GPU_PACKAGE = re.compile(rf"-packages/({GPU_PACKAGES}|kernels|torch/cuda)/")
# These name a device or gloo, and have nothing to do with the stand-in.
ANYWHERE = re.compile(
    r"Connection (closed|reset)|Broken pipe|Timed out|device type at start of device string|Invalid device string"
    r"|invalid tensor (size|type)|op\.preamble\.length"
)
ALWAYS_THE_SCRIPTS = NameError | LookupError | ArithmeticError | SyntaxError
OURS = str(Path(__file__).parent)


def excuse(gpus: Gpus, error: BaseException) -> str | None:
    if gpus.real >= gpus.claimed or out_of_memory(error) or ANYWHERE.search(str(error)):
        return None
    if not _is_the_stand_ins(error):
        return excuse(gpus, error.__cause__) if error.__cause__ else None
    what = f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
    return (
        f"The script needs something that the stand-in for its GPUs lacks ({what}). This says nothing against the "
        "script. Turn that feature off, or audit it with a GPU for each rank."
    )


def _is_the_stand_ins(error: BaseException) -> bool:
    frames = traceback.extract_tb(error.__traceback__)
    if not frames:
        return False
    file, line, text = frames[-1].filename, frames[-1].line or "", str(error)
    if IN_A_GPU_PACKAGE.search(file):
        return True
    if isinstance(error, ImportError):
        return bool(NEEDS_A_GPU.search(error.name or text))
    if is_the_users(file) and line.startswith(("raise", "assert")):
        return bool(NAMES_A_PACKAGE.search(text))
    if isinstance(error, ALWAYS_THE_SCRIPTS):
        return False
    if isinstance(error, AttributeError) and error.name:
        if isinstance(error.obj, ModuleType):
            return error.obj is torch._C or (error.obj is torch.distributed and "NCCL" in error.name)
        return type(error.obj).__module__.startswith(__package__)
    if isinstance(error, OSError):
        return bool(re.search(r"nvidia-smi|nvcc|libcu|libnv|CUDA_HOME", text))
    if file.startswith(OURS) and "original(" not in line and isinstance(error, TypeError):
        return True  # The stand-in's function does not take what the real one does.
    # Python's own errors only repeat the script's words, as in int("cuda:0").
    return bool(NEEDS_A_GPU.search(text)) and (isinstance(error, RuntimeError) or not is_the_users(file))
