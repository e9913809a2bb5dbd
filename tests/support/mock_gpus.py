"""GPUs for a machine that has none, in every process that is started with the environment made here.

Tensors are plain ones on `cuda:N`, hold real numbers and refuse to mix with the host's. The mock has CUDA's rules for
forks and CUDA_VISIBLE_DEVICES, a generator for each GPU, memory figures, TF32, and a NCCL that refuses a shared card.
It has no real kernel, stream or cuDNN. mock_cuda/ holds its code. These variables change it:

    MOCK_CUDA_GPUS    how many there are
    MOCK_CUDA_NAME    their name
    MOCK_CUDA_FAULT   old_driver, no_kernels (a card that the build has dropped), or mig (slices of one card)
"""

import shutil
import subprocess
from pathlib import Path

import pytest
import torch

from sweepgrad.folder.store import locked

HOME, TORCH = Path(__file__).with_name("mock_cuda"), Path(torch.__file__).parent


def environment(tmp_path_factory):
    if torch.version.hip or not shutil.which("g++"):
        pytest.skip("the mock GPUs need g++, and a build of torch for CPUs or CUDA")
    base = tmp_path_factory.getbasetemp()
    library = (base.parent if base.name.startswith("popen-") else base) / "mock_cuda.so"  # one for all workers
    with locked(library.with_suffix(".lock")):
        if not library.exists():
            link = [f"-L{TORCH}/lib", f"-Wl,-rpath,{TORCH}/lib", "-ltorch_cpu", "-lc10", "-o", library]
            flags = ["-std=c++20", "-shared", "-fPIC", "-w", f"-I{TORCH}/include"]
            subprocess.run(["g++", *flags, HOME / "device.cpp", *link], check=True)
    return {"PYTHONPATH": str(HOME), "MOCK_CUDA_LIBRARY": str(library), "MOCK_CUDA_GPUS": "2"}
