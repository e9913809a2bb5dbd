"""Trains a generated script to its end in float64, on real gloo ranks and without sweepgrad.

Ranks are forked from this process, which imports torch once and computes nothing with it.
"""

import ast
import copy
import functools
import multiprocessing
import os
import pickle
import sys
import tempfile
import time
from dataclasses import dataclass
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path

import numpy as np
import torch
import torch._dynamo  # An optimizer would import it anew in each rank, which takes seconds.
import torch.distributed as dist
import torch.distributed.fsdp
import torch.nn.functional as F
from generated_loops import Layout
from torch.distributed.tensor import DTensor

# A whole run takes under a second. The limits leave room for a busy machine, on which a seed must give the same loop.
COLLECTIVE_TIMEOUT = timedelta(seconds=10)
RUN_TIMEOUT_S = 60


@dataclass
class Trained:
    """One rank's weights, each as one vector, and their losses on the whole data set."""

    first: np.ndarray
    final: np.ndarray
    first_loss: float
    final_loss: float


class DidNotFinish(Exception):
    pass


def train(source: str, layout: Layout) -> list[Trained]:
    """What each rank ends with."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        fork = multiprocessing.get_context("fork")
        ranks = [fork.Process(target=_rank, args=(source, layout, rank, folder)) for rank in range(layout.world_size)]
        try:
            for process in ranks:
                process.start()
            _wait_for(ranks, folder)
        finally:
            for process in ranks:
                if process.is_alive():
                    process.kill()
                    process.join()
        return [pickle.loads((folder / f"{rank}.pickle").read_bytes()) for rank in range(layout.world_size)]


def _wait_for(ranks: list, folder: Path) -> None:
    deadline = time.monotonic() + RUN_TIMEOUT_S
    running = {process.sentinel: rank for rank, process in enumerate(ranks)}
    while running:
        ended = wait(running, timeout=deadline - time.monotonic())
        if not ended:
            raise DidNotFinish("it hangs")
        rank = running.pop(ended[0])
        ranks[rank].join()
        if ranks[rank].exitcode:
            last_line = (folder / f"{rank}.log").read_text().strip().rpartition("\n")[2]
            raise DidNotFinish(f"it crashes: {last_line}")


def _rank(source: str, layout: Layout, rank: int, folder: Path) -> None:
    log = os.open(folder / f"{rank}.log", os.O_WRONLY | os.O_CREAT)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    os.dup2(log, 2)
    torch.set_num_threads(1)
    sys.argv = ["loop.py", str(layout.micro_batch), str(layout.accum_steps)]
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group = functools.partial(
        dist.init_process_group,
        init_method=(folder / "store").as_uri(),
        rank=rank,
        world_size=layout.world_size,
        timeout=COLLECTIVE_TIMEOUT,
    )
    names = {"__name__": "__main__"}
    (folder / f"{rank}.pickle").write_bytes(pickle.dumps(_run(source, names)))
    dist.barrier()
    os._exit(0)  # Freeing a gloo group can deadlock with its worker thread, which would pass for the script's hang.


def _run(source: str, names: dict) -> Trained:
    statements = ast.parse(source).body
    built = 1 + next(index for index, node in enumerate(statements) if ast.unparse(node).startswith("net = "))

    # The data and the first weights are drawn in fp32, since float64 would draw others than the audit sees.
    _execute(statements[:built], names)
    torch.set_default_dtype(torch.float64)
    net = names["net"].double()
    for name in ("inputs", "targets"):
        if names[name].is_floating_point():
            names[name] = names[name].double()
    plain = copy.deepcopy(net)
    first, first_loss = _weights(net), _loss(plain, names["inputs"], names["targets"])

    # The last statement is left out: it ends the process group, which is needed to gather sharded weights.
    _execute(statements[built:-1], names)
    final = _weights(net)
    torch.nn.utils.vector_to_parameters(final, plain.parameters())
    return Trained(first.numpy(), final.numpy(), first_loss, _loss(plain, names["inputs"], names["targets"]))


def _execute(statements: list[ast.stmt], names: dict) -> None:
    exec(compile(ast.Module(statements, type_ignores=[]), "loop.py", "exec"), names)


@torch.no_grad()
def _weights(net: torch.nn.Module) -> torch.Tensor:
    return torch.cat([(p.full_tensor() if isinstance(p, DTensor) else p).flatten() for p in net.parameters()])


@torch.no_grad()
def _loss(net: torch.nn.Module, inputs: torch.Tensor, targets: torch.Tensor) -> float:
    if targets.is_floating_point():
        return F.mse_loss(net(inputs), targets).item()
    return F.cross_entropy(net(inputs).flatten(0, -2), targets.flatten()).item()
