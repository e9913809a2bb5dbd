"""What it costs a rank to note a collective: `python benchmarks/collectives.py`. Two ranks add up four numbers."""

import statistics
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing

from sweepgrad.diagnosis.hangs.proofs import Meetings
from sweepgrad.folder.round import Round
from sweepgrad.folder.trails import Trails
from sweepgrad.measure.collectives import CallLog, Progress

CALLS = 10_000


def microseconds() -> float:
    """Of the calling thread's CPU time, which does not hold the wait for the other rank."""
    numbers, rounds = torch.ones(4), []
    for _ in range(5):
        started = time.thread_time()
        for _ in range(CALLS // 5):
            dist.all_reduce(numbers)
        rounds.append((time.thread_time() - started) / (CALLS // 5) * 1e6)
    return statistics.median(rounds)


def rank_main(rank: int, folder: str) -> None:
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    plain = microseconds()
    CallLog(Round(Path(folder)), rank, lambda: Progress(0))
    noted = microseconds()
    if rank == 0:
        print(f"an all_reduce takes {plain:.0f} µs of its thread, and {noted:.0f} µs when it is noted")
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(rank_main, (folder,), nprocs=2)
        started = time.perf_counter()
        Meetings(Trails(Round(Path(folder)), 2).read()).conflict()
        print(f"to read and match one takes {(time.perf_counter() - started) / CALLS / 2 * 1e6:.1f} µs for each rank")
