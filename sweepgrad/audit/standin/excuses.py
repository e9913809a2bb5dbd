"""Tell the errors that come from having no GPU from those that the script would meet on its own hardware too."""

import re
import traceback
from pathlib import Path

from sweepgrad.audit.standin.gpus import Gpus
from sweepgrad.recorder.patching import is_the_users
from sweepgrad.runtime.numerics import out_of_memory

GPU_PACKAGES = (
    r"triton|flash_attn\w*|flash_?attention\w*|bitsandbytes|apex|xformers|deepspeed|transformer_engine|cupy|pynvml"
    r"|liger_kernel|mamba_ssm|causal_conv1d|nvidia|vllm"
)
NEEDS_A_GPU = re.compile(
    rf"(?<![a-z])(cuda|cudnn|cublas|nccl|nvcc|nvml|nvtx|gloo(?! ?/)|gpus?|accelerator device|{GPU_PACKAGES})(?![a-z])"
    r"|ProcessGroup(Gloo|NCCL)|libcuda|dummy base class|'CPU' backend|\b(on|for) (the )?CPU\b|No available kernel",
    re.IGNORECASE,
)
NO_HALF_KERNEL = re.compile(r"not implemented for '(Half|BFloat16|Float8\w*)'|mixed dtype \(CPU\)|primitive descriptor")
LOST_A_PEER = re.compile(r"Connection (closed|reset)|Broken pipe|Timed out")
OURS = str(Path(__file__).parent)


def excuse(gpus: Gpus, error: BaseException) -> str | None:
    if gpus.real >= gpus.claimed or out_of_memory(error) or LOST_A_PEER.search(str(error)):
        return None
    if not _is_the_stand_ins(gpus, error):
        return excuse(gpus, error.__cause__) if error.__cause__ else None
    what = f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
    return (
        f"The script needs something that the stand-in for its GPUs lacks ({what}). This says nothing against the "
        "script. Turn that feature off, or audit it with a GPU for each rank."
    )


def _is_the_stand_ins(gpus: Gpus, error: BaseException) -> bool:
    frames = traceback.extract_tb(error.__traceback__)
    if not frames:
        return False
    file, line = frames[-1].filename, frames[-1].line or ""
    if file.startswith(OURS) and "original(" not in line:  # not merely handed on from the function that it wraps
        return True
    if is_the_users(file) and line.startswith(("raise", "assert")):
        return False
    if any(re.search(rf"-packages/({GPU_PACKAGES}|torch/cuda)/", frame.filename) for frame in frames[-1:]):
        return True
    if isinstance(error, ImportError):
        return bool(NEEDS_A_GPU.search(str(error)))
    if isinstance(error, NameError | KeyError | FileNotFoundError) or not gpus.used:
        return False
    if isinstance(error, AttributeError):
        return type(error.obj).__module__.startswith(("sweepgrad", "types")) or "torch._C" in str(error)
    return bool(NEEDS_A_GPU.search(str(error)) or NO_HALF_KERNEL.search(str(error)))
