"""Whether torch would find a GPU on this machine, without the seconds that importing it takes."""

import importlib.util
import os
import re
import subprocess
import sys
from pathlib import Path

# In a process of its own: once a program has started CUDA, it can no longer choose its GPUs or fork workers.
ASK_THE_DRIVER = """
import ctypes, sys
cuda, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
sys.exit(cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count)) or count.value == 0)
"""


def has_gpu() -> bool:
    spec = importlib.util.find_spec("torch")
    build = Path(str(spec and spec.origin)).with_name("version.py").read_text()
    if re.search(r"^hip\b.*= *['\"]", build, re.MULTILINE):
        return os.path.exists("/dev/kfd")
    if re.search(r"^cuda\b.*= *None", build, re.MULTILINE):
        return False
    asked = subprocess.run([sys.executable, "-I", "-S", "-c", ASK_THE_DRIVER], capture_output=True, check=False)
    return asked.returncode == 0
