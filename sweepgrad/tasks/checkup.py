"""The task that `sweepgrad doctor` runs: a tiny classifier, whose ranks each write down what they found."""

import contextlib
import json
import os
import socket
import subprocess
import time
import urllib.error
import urllib.request
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from sweepgrad.task import Task

ELEMENTS = 2**20


def task(notes: str, server: str | None = None) -> Task:
    """`notes` is a folder that the driver reads. `server` is W&B's, if a compute node has to reach it."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    found = {"host": socket.gethostname(), "node": int(os.environ["GROUP_RANK"]), **_gpu(), **_all_reduce()}
    if server and rank == 0 and ranks > 1:
        found["server_error"] = _reach(server)
    Path(notes).mkdir(exist_ok=True)
    Path(notes, f"{rank}-of-{ranks}.json").write_text(json.dumps(found))

    rows = torch.randn(max(256, 32 * ranks), 16, generator=torch.Generator().manual_seed(0))
    return Task(
        model=lambda: nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 4)),
        train=torch.utils.data.TensorDataset(rows, rows[:, :4].argmax(1)),
        loss=lambda model, batch: nn.functional.cross_entropy(model(batch[0]), batch[1]),
    )


def _gpu() -> dict[str, Any]:
    if not torch.cuda.is_initialized():
        return {}
    driver = "unknown"
    with contextlib.suppress(OSError, subprocess.SubprocessError, IndexError):
        ask = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
        driver = subprocess.check_output(ask, text=True, timeout=10).split()[0]
    major, minor = torch.cuda.get_device_capability()
    return {
        "gpu": f"{torch.cuda.get_device_name()} (sm_{major}{minor}), driver {driver}, CUDA {torch.version.cuda}",
        "nccl": ".".join(map(str, torch.cuda.nccl.version())) if dist.is_nccl_available() else None,
    }


def _all_reduce() -> dict[str, Any]:
    """The first also connects the ranks, so the second is timed."""
    ranks, device, right = dist.get_world_size(), "cuda" if torch.cuda.is_initialized() else "cpu", True
    for _ in range(2):
        numbers, started = torch.full((ELEMENTS,), dist.get_rank() + 1.0, device=device), time.perf_counter()
        dist.all_reduce(numbers)
        right &= bool((numbers == ranks * (ranks + 1) / 2).all())
    seconds = time.perf_counter() - started
    return {"sum_is_right": right, "seconds": seconds, "interface": os.environ.get("GLOO_SOCKET_IFNAME")}


def _reach(server: str) -> str | None:
    try:
        urllib.request.urlopen(server, timeout=5).close()
    except urllib.error.HTTPError:  # Any answer will do.
        return None
    except (OSError, ValueError) as error:
        return str(getattr(error, "reason", error))
    return None
