"""Run a command in a scratch folder, and measure it."""

import json
import os
import subprocess
import sys
import time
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


def python(*arguments: str, cwd: Path, status: int = 0, memory: bool = False) -> Timed:
    environment = os.environ | {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    timed, log, started = Timed(), cwd / "output.log", time.perf_counter()
    with open(log, "w") as file:
        process = psutil.Popen(
            [sys.executable, *arguments], cwd=cwd, env=environment, stdout=file, stderr=subprocess.STDOUT
        )
        while memory and process.poll() is None:
            _sample(process, timed)
            time.sleep(0.5)
        code = process.wait()
    timed.seconds, timed.output = time.perf_counter() - started, log.read_text()
    if code != status:
        sys.exit(timed.output)
    return timed


def _sample(driver: psutil.Process, timed: Timed) -> None:
    try:
        timed.driver_mib = max(timed.driver_mib, driver.memory_info().rss / 2**20)
        forks = [p for p in driver.children(recursive=True) if "submitit.core._submit" in p.cmdline()]
        timed.rank_mib = max(
            [timed.rank_mib, *(p.memory_info().rss / 2**20 for p in forks if os.getpgid(p.pid) == p.pid)]
        )
    except (psutil.Error, ProcessLookupError):
        pass  # It ended while it was being looked at.


def cells(folder: Path) -> list[dict]:
    return json.loads((folder / "results.json").read_text())["cells"]


def history(folder: Path, cell: dict) -> list[dict]:
    return [json.loads(line) for line in (folder / "cells" / cell["id"] / "history.jsonl").read_text().splitlines()]
