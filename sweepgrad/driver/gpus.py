"""How many GPUs torch would find on this machine, without the seconds that importing it takes."""

import importlib.util
import os
import re
import subprocess
import sys
from pathlib import Path

# In a process of its own: once a program has started CUDA, it can no longer choose its GPUs or fork workers.
ASK_THE_DRIVER = """
import ctypes
cuda, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
print(0 if cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count)) else count.value)
"""


def count() -> int:
    """AMD's count as one."""
    spec = importlib.util.find_spec("torch")
    build = Path(str(spec and spec.origin)).with_name("version.py").read_text()
    if re.search(r"^hip\b.*= *['\"]", build, re.MULTILINE):
        return int(os.path.exists("/dev/kfd"))
    if re.search(r"^cuda\b.*= *None", build, re.MULTILINE):
        return 0
    asked = subprocess.run([sys.executable, "-I", "-S", "-c", ASK_THE_DRIVER], capture_output=True, check=False)
    return int(asked.stdout) if asked.returncode == 0 else 0
