"""With this folder on PYTHONPATH, a login node sees the folder STALE_FOLDER as an NFS client would.

A file that was once missing stays missing until its folder is opened or this process creates it. With STALE_SECONDS,
opening the folder does not help, and what a job writes shows only after that time.
"""

import builtins
import errno
import io
import os
import time

FOLDER, SECONDS = os.environ["STALE_FOLDER"], float(os.environ.get("STALE_SECONDS", 0))
missed, real_stat = set(), os.stat


def is_hidden(path):
    try:
        age = time.time() - real_stat(path).st_mtime
    except FileNotFoundError:
        missed.add(path)
        return False
    return path in missed and not 0 < SECONDS < age


def reading(original):
    def read(path, *args, **kwargs):
        name = os.fspath(path) if isinstance(path, str | os.PathLike) else ""
        if name.startswith(FOLDER) and name.endswith((".json", ".jsonl")):
            if set(args[0] if args else kwargs.get("mode", "r")) & set("wax"):
                opened = original(path, *args, **kwargs)
                missed.discard(name)
                return opened
            if is_hidden(name):
                raise FileNotFoundError(errno.ENOENT, "No such file or directory", name)
        return original(path, *args, **kwargs)

    return read


def listing(original):
    def list_folder(folder="."):
        if not SECONDS and not isinstance(folder, int):
            missed.difference_update([path for path in missed if os.path.dirname(path) == os.fspath(folder)])
        return original(folder)

    return list_folder


def replace(source, target, original=os.replace):
    original(source, target)
    missed.discard(os.fspath(target))


if "SLURM_JOB_ID" not in os.environ:
    builtins.open = io.open = reading(io.open)
    os.stat, os.replace = reading(os.stat), replace
    os.listdir, os.scandir = listing(os.listdir), listing(os.scandir)
