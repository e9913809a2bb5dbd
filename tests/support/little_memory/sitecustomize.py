"""With this folder on PYTHONPATH, 4 GiB are free, and none while the process whose id is in the file $HOG lives."""

import os
from pathlib import Path

import psutil


def virtual_memory(real=psutil.virtual_memory):
    hog = Path(os.environ["HOG"])
    taken = hog.exists() and (pid := hog.read_text()) and psutil.pid_exists(int(pid))
    return real()._replace(available=0 if taken else 2**32)


psutil.virtual_memory = virtual_memory
