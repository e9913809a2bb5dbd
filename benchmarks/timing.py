"""Run a command in a scratch folder, and measure it."""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import psutil

HERE = Path(__file__).resolve().parent
SWEEPGRAD = ["-m", "sweepgrad"]
WORKLOAD = [*SWEEPGRAD, "-m", f"task={HERE}/workload.py", "device=cpu"]
AXES = ["world_size=1,2,4", "accum_steps=1,2,4", "amp=fp32,bf16,fp16", "sync=last,every"]


@dataclass
class Timed:
    seconds: float = 0.0
    output: str = ""
    driver_mib: float = 0.0  # peak resident memory
    rank_mib: float = 0.0  # of the largest of the processes that lead their own group
    machine_mib: float = 0.0  # the most that the free memory fell by


def python(*arguments: str, cwd: Path, status: int = 0, memory: bool = False) -> Timed:
    environment = os.environ | {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    timed, log, started = Timed(), cwd / "output.log", time.perf_counter()
    free = psutil.virtual_memory().available
    with open(log, "w") as file:
        process = psutil.Popen(
            [sys.executable, *arguments], cwd=cwd, env=environment, stdout=file, stderr=subprocess.STDOUT
        )
        while memory and process.poll() is None:
            _sample(process, timed)
            timed.machine_mib = max(timed.machine_mib, (free - psutil.virtual_memory().available) / 2**20)
            time.sleep(0.2)
        code = process.wait()
    timed.seconds, timed.output = time.perf_counter() - started, log.read_text()
    if code != status:
        sys.exit(timed.output)
    return timed


def _sample(driver: psutil.Process, timed: Timed) -> None:
    try:
        timed.driver_mib = max(timed.driver_mib, driver.memory_info().rss / 2**20)
        forks = [p for p in driver.children(recursive=True) if "submitit.core._submit" in p.cmdline()]
        timed.rank_mib = max([timed.rank_mib, *(_peak_mib(p.pid) for p in forks if os.getpgid(p.pid) == p.pid)])
    except (psutil.Error, OSError):
        pass  # It ended while it was being looked at.


def _peak_mib(pid: int) -> float:
    """The kernel keeps it, so no peak falls between two samples."""
    return sum(int(kib) for kib in re.findall(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())) / 1024


def cells(folder: Path) -> list[dict]:
    return json.loads((folder / "results.json").read_text())["cells"]


def history(folder: Path, cell: dict) -> list[dict]:
    return [json.loads(line) for line in (folder / "cells" / cell["id"] / "history.jsonl").read_text().splitlines()]


def run_parts(usage: str, *parts: Callable[[Path], None]) -> None:
    """Those that the command line names, or all; each in a scratch folder."""
    named = {part.__name__: part for part in parts}
    for chosen in sys.argv[1:] or named:
        if chosen not in named:
            sys.exit(usage)
        print(f"# {named[chosen].__doc__}", flush=True)
        with tempfile.TemporaryDirectory() as folder:
            named[chosen](Path(folder))
