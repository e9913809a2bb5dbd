"""`wandb.system_metrics`: what each rank uses of its machine, sampled by the process that forked it."""

import contextlib
import subprocess
import time
from collections.abc import Mapping

import psutil

from sweepgrad.folder import history
from sweepgrad.folder.files import Json, read_json
from sweepgrad.folder.round import Round
from sweepgrad.folder.store import Store

EVERY_S = 5.0
CHECK_S = 0.5  # between checks for a cell that has just started
OF_A_GPU = {  # by nvidia-smi's name: ours, and the factor between their units
    "utilization.gpu": ("gpu_percent", 1),
    "memory.used": ("gpu_memory_bytes", 2**20),
    "power.draw": ("gpu_watts", 1),
    "temperature.gpu": ("gpu_celsius", 1),
}


class Usage:
    def __init__(self, store: Store, round: Round, pids: Mapping[int, int]) -> None:
        self.store, self.round = store, round
        self.ranks = {rank: psutil.Process(pid) for rank, pid in pids.items()}
        self._cpu = dict.fromkeys(pids, (time.monotonic(), 0.0))  # when it was last read, and the seconds used by then
        self._sampled: dict[int, tuple[str, float]] = {}  # the cell, and when
        self._checked = 0.0

    def sample(self) -> None:
        """Call it often. A cell is sampled once it trains, and then every few seconds."""
        if (now := time.monotonic()) - self._checked < CHECK_S:
            return
        self._checked, gpus = now, None
        for rank in self.ranks:
            with contextlib.suppress(OSError, psutil.Error):  # A full disk, or a rank that has just ended
                pulse = read_json(self.round.file("pulse", rank)) or {}
                cell, when = self._sampled.get(rank, (None, 0.0))
                if not (pulse.get("steps") or pulse.get("step")):
                    self._of_processes(rank)  # What it takes to set a cell up must not count as training.
                elif pulse["cell"] != cell or now - when >= EVERY_S:
                    self._sampled[rank] = (pulse["cell"], now)
                    row = {"step": pulse["step"] + 1} | self._of_processes(rank, pulse.get("traced", False))
                    if not row["resident_bytes"]:  # The rank has ended.
                        continue
                    if own := (read_json(self.round.file("machine", rank)) or {}).get("own_gpu"):
                        gpus = of_gpus() if gpus is None else gpus
                        row |= gpus.get(own, {})
                    path = self.store.cell(pulse["cell"]).usage(rank)
                    path.parent.mkdir(exist_ok=True)
                    with open(path, "a") as file:
                        file.write(history.line(row))

    def _of_processes(self, rank: int, traced: bool = False) -> Json:
        """The rank with all that it has started, such as a DataLoader's workers.

        If it is `traced`, the first process is its tracer, whose memory is the rank's own over again.
        """
        seconds, resident = 0.0, 0
        for process in [self.ranks[rank], *self.ranks[rank].children(recursive=True)]:
            with contextlib.suppress(psutil.Error):
                seconds += sum(process.cpu_times()[:4])  # with its children that have ended
                resident += 0 if traced and process is self.ranks[rank] else process.memory_info().rss
        (then, before), now = self._cpu[rank], time.monotonic()
        self._cpu[rank] = (now, seconds)
        return {"cpu_percent": round(100 * max(0, seconds - before) / (now - then), 1), "resident_bytes": resident}


def of_gpus() -> dict[str, Json]:
    """By UUID, as torch writes it. Empty if nvidia-smi does not answer."""
    found: dict[str, Json] = {}
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        command = ["nvidia-smi", f"--query-gpu=uuid,{','.join(OF_A_GPU)}", "--format=csv,noheader,nounits"]
        for line in subprocess.check_output(command, text=True, timeout=EVERY_S).splitlines():
            uuid, *readings = line.split(", ")
            own = found[uuid.removeprefix("GPU-")] = {}
            for (name, factor), reading in zip(OF_A_GPU.values(), readings, strict=False):
                with contextlib.suppress(ValueError):  # [N/A]
                    own[name] = float(reading) * factor
    return found
