"""Join a job's ranks into a process group that no other job can meet."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.distributed as dist

from sweepgrad.folder import provenance
from sweepgrad.folder.files import Json
from sweepgrad.folder.round import SIDE_BY_SIDE, Round
from sweepgrad.runtime import hardware
from sweepgrad.runtime.meeting import NEVER, RankInfo, meet
from sweepgrad.runtime.sums import start_sum
from sweepgrad.spec.values import counted


@dataclass(frozen=True)
class Group:
    """torch's default group. Tensors on GPUs go through NCCL if each rank has its own, and all else through gloo."""

    rank_info: RankInfo
    device: torch.device
    ranks_share: str | None  # cores or GPUs, if there are too few
    ran_on: Json  # hardware, backend, cpu_fallback and provenance, as in a cell's result
    crowded: Callable[[], bool] = bool  # whether the cell that it runs has had a neighbour

    @property
    def timing_caveat(self) -> str | None:
        """What makes the timing of the cell that it runs unrepresentative."""
        return "; ".join(filter(None, [self.ranks_share, SIDE_BY_SIDE if self.crowded() else None])) or None

    def free_gpu_memory(self) -> None:
        """Every rank must call it. torch keeps what it has freed, and a rank on the same GPU cannot have that."""
        if self.device.type == "cuda":
            torch.cuda.empty_cache()
            self.sum([0.0])

    def sum(self, numbers: list[float]) -> list[float]:
        return start_sum(torch.tensor(numbers, dtype=torch.float64))().tolist()


def sharing(rank_info: RankInfo, gpus: int) -> str | None:
    if gpus:
        return f"{rank_info.local_size} ranks shared {counted(gpus, 'GPU')}" if rank_info.local_size > gpus else None
    if rank_info.cores and rank_info.local_size * rank_info.threads > rank_info.cores:
        return f"{rank_info.local_size} ranks shared {counted(rank_info.cores, 'core')}"
    return None


def join(rank_info: RankInfo, round: Round, device: str, crowded: Callable[[], bool]) -> Group:
    gpus = hardware.choose(device, rank_info.local_size, round)
    own = torch.device("cuda", rank_info.local_rank % len(gpus.names)) if gpus.names else torch.device("cpu")
    if gpus.names:
        torch.cuda.set_device(own)
        _warm_up(own)
    store, ranks = meet(rank_info, round).store, rank_info.world_size
    # By identity, since a scheduler may show each rank only its own GPU. NCCL refuses two ranks on one.
    store.set(f"card {rank_info.rank}", hardware.card(own) if gpus.names else "none")
    cards = set(store.multi_get([f"card {rank}" for rank in range(ranks)]))
    nccl = b"none" not in cards and len(cards) == ranks
    backend = "cpu:gloo,cuda:nccl" if nccl else "gloo"
    dist.init_process_group(backend, store=store, rank=rank_info.rank, world_size=ranks, timeout=NEVER)
    if nccl:
        shared = None
    elif gpus.names:
        shared = f"{ranks} ranks shared {counted(len(cards), 'GPU')}"
    else:
        shared = sharing(rank_info, gpus=0)
    ran_on = gpus.ran_on(own.index, "nccl" if nccl else "gloo")
    ran_on["provenance"] = provenance.of_round(round) if rank_info.rank == 0 else None
    return Group(rank_info, own, shared, ran_on, crowded)


def _warm_up(device: torch.device) -> None:
    """cuBLAS takes a workspace for each thread at its first product, which would count as the first cell's memory."""
    for dtype in (torch.float32, torch.float16):
        square = torch.ones(16, 16, dtype=dtype, device=device, requires_grad=True)
        torch.nn.functional.linear(square @ square, square, square[0]).sum().backward()
