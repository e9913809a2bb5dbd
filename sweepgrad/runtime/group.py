"""Join a job's ranks into a process group that no other job can meet."""

import datetime
import os
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from sweepgrad.errors import TaskError
from sweepgrad.folder.files import read_json, write_json
from sweepgrad.folder.round import Round
from sweepgrad.spec.values import counted

FEW_RANKS = 8
NEVER = datetime.timedelta(days=7)  # The supervisor decides what a hang is, not a collective's own timeout.


@dataclass(frozen=True)
class Seat:
    """Where a rank sits."""

    rank: int
    world_size: int
    local_rank: int
    local_size: int
    host: str  # of rank 0
    threads: int
    cores: int | None  # that the ranks of this node share; None when a scheduler gave each its own


@dataclass(frozen=True)
class Group:
    seat: Seat
    device: torch.device
    gradients: Any  # NCCL if each rank has a GPU, else gloo. The default group is gloo, for small CPU tensors.
    shared: str | None  # what the ranks have to share, which makes timings unrepresentative

    def sum(self, numbers: list[float]) -> list[float]:
        return self.start_sum(torch.tensor(numbers, dtype=torch.float64))().tolist()

    def start_sum(self, small: torch.Tensor) -> Callable[[], torch.Tensor]:
        """Returns a function that waits for the sum over ranks."""
        ranks = self.seat.world_size
        if ranks == 1:
            return lambda: small
        if small.is_cuda or ranks > FEW_RANKS:
            everyones = small[None]
            work = dist.all_reduce(everyones, group=self.gradients if small.is_cuda else None, async_op=True)
        else:  # One exchange, where gloo's ring would take 2 (ranks - 1) in a row.
            everyones = small.new_empty(ranks, len(small))
            work = dist.all_to_all_single(everyones, small.repeat(ranks, 1), async_op=True)

        def wait() -> torch.Tensor:
            work.wait()
            return everyones.sum(0)

        return wait


def open_store(seat: Seat, round: Round) -> tuple[dist.TCPStore | None, int]:
    """Rank 0 listens on a port that the system picks, and tells the others through the round's folder."""
    if seat.rank > 0:
        while (address := read_json(round.address_file)) is None:
            time.sleep(0.005)
            os.listdir(round.path)  # On NFS, this drops the cached "no such file".
        return None, address["port"]
    listener = socket.create_server((seat.host if seat.host == "127.0.0.1" else "", 0), backlog=4096)
    port = listener.getsockname()[1]
    # multi_tenant: a script's own init_process_group then finds this server, and does not bind the port again.
    options: dict[str, Any] = {"wait_for_workers": False, "multi_tenant": True, "master_listen_fd": listener.detach()}
    try:
        store = dist.TCPStore(seat.host, port, None, True, NEVER, **options)
    except NotImplementedError:  # In torch 2.6, only the older backend takes a socket.
        store = dist.TCPStore(seat.host, port, None, True, NEVER, use_libuv=False, **options)
    write_json(round.address_file, {"port": port}, durable=False)
    return store, port


def sharing(seat: Seat, gpus: int) -> str | None:
    if gpus:
        return f"{seat.local_size} ranks shared {counted(gpus, 'GPU')}" if seat.local_size > gpus else None
    if seat.cores and seat.local_size * seat.threads > seat.cores:
        return f"{seat.local_size} ranks shared {counted(seat.cores, 'core')}"
    return None


def join(seat: Seat, round: Round, device: str) -> Group:
    gpus = 0 if device == "cpu" else torch.cuda.device_count()
    if device == "cuda" and not gpus:
        raise TaskError(f"device=cuda, but torch sees no GPU on {socket.gethostname()}. Use device=cpu.")
    own = torch.device("cuda", seat.local_rank % gpus) if gpus else torch.device("cpu")
    if gpus:
        torch.cuda.set_device(own)
    store, port = open_store(seat, round)
    store = store or dist.TCPStore(seat.host, port, None, False, NEVER)
    dist.init_process_group("gloo", store=store, rank=seat.rank, world_size=seat.world_size, timeout=NEVER)
    everyone: list[Any] = [None] * seat.world_size
    dist.all_gather_object(everyone, str(torch.cuda.get_device_properties(own).uuid) if gpus else None)
    # By identity, since a scheduler may show each rank only its own GPU. NCCL refuses two ranks on one.
    nccl = all(everyone) and len(set(everyone)) == seat.world_size
    shared = (
        None
        if nccl
        else f"{seat.world_size} ranks shared {len(set(everyone))} of the GPUs"
        if gpus
        else sharing(seat, 0)
    )
    return Group(seat, own, dist.new_group(backend="nccl", timeout=NEVER) if nccl else dist.group.WORLD, shared)
