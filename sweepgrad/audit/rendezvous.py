"""A script's ranks meet at sweepgrad's store, whatever address or store the script holds."""

import inspect
import os
import sys
import time
from collections.abc import Callable
from typing import Any, NoReturn
from urllib.parse import parse_qsl, urlparse

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from sweepgrad.folder.files import write_json
from sweepgrad.folder.round import Round
from sweepgrad.measure.patching import wrap
from sweepgrad.runtime.meeting import NEVER, RankInfo, meet

Call = Callable[..., Any]
# Another rank usually comes within milliseconds, and may take minutes.
FIRST_PAUSE_S, PAUSE_GROWTH, LONGEST_PAUSE_S = 0.001, 1.2, 0.1
CLOSING_PAUSE_S = 0.005  # The next run waits for this one's end.


class Rendezvous:
    def __init__(self, rank_info: RankInfo, round: Round) -> None:
        self.rank_info, self.round = rank_info, round
        meeting = meet(rank_info, round)
        self.store, self.host, self.port = meeting.store, meeting.host, meeting.port
        self.backend: str | None = None  # that the script's groups really run on
        self.store.add("connected", 1)
        self.groups = 0  # how often the script has called init_process_group
        self.left_early = False

    def install(self, give_up: Callable[[str], NoReturn]) -> None:
        self._give_up = give_up
        for module in (dist, c10d):
            wrap(module, "init_process_group", self._init)
        wrap(c10d, "_new_process_group_helper", self._new_group)
        host, port, real = self.host, self.port, dist.TCPStore

        class TCPStore(real):  # type: ignore[misc, valid-type]
            def __init__(self, *args: Any, **kwargs: Any) -> None:
                super().__init__(host, port, None, False, NEVER)

        for module in (dist, sys.modules["torch.distributed.rendezvous"]):
            vars(module)["TCPStore"] = TCPStore

    def _new_group(self, original: Call, *args: Any, **kwargs: Any) -> Any:
        group, store = original(*args, **kwargs)
        if self.backend != "nccl" and group in c10d._world.pg_backend_config:
            self.backend = "nccl" if "nccl" in c10d._world.pg_backend_config[group] else "gloo"
        return group, store

    def _init(self, original: Call, *args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(original).bind(*args, **kwargs).arguments
        if dist.is_initialized() or given.get("backend") in ("fake", "mpi"):
            return original(*args, **kwargs)
        in_the_address = dict(parse_qsl(urlparse(given.pop("init_method", None) or "").query))

        def read(name: str, otherwise: int) -> int:
            stated = given.get(name, -1)
            return int(in_the_address.get(name, os.environ.get(name.upper(), otherwise)) if stated == -1 else stated)

        rank, size = read("rank", self.rank_info.rank), read("world_size", self.rank_info.world_size)
        if size == 1:  # A script may leave each process to itself.
            return original(**given | {"store": dist.HashStore(), "rank": rank, "world_size": 1})
        if size != self.rank_info.world_size:
            self.give_up(
                f"The script sets up a group of {size} ranks, in a run with {self.rank_info.world_size}. "
                "Let it take the number from WORLD_SIZE or torch.cuda.device_count(), or pass it as {world_size}."
            )
        self.groups += 1
        store = dist.PrefixStore(f"group {self.groups}", self.store)
        store.set(f"rank {rank}", "")
        store.add("arrived", 1)
        self.wait_until(lambda: store.add("arrived", 0) == size)
        if not store.check([f"rank {other}" for other in range(size)]):
            self.give_up(
                "Two of the script's processes claim the same rank. Let it take its rank from RANK, as under torchrun."
            )
        return original(**given | {"store": store, "rank": rank, "world_size": size})

    def wait_until(self, done: Callable[[], bool]) -> None:
        """For another rank, unless that has given up."""
        pause = FIRST_PAUSE_S
        while not done():
            if reason := self.why_another_left():
                self.give_up(reason)
            time.sleep(pause := min(PAUSE_GROWTH * pause, LONGEST_PAUSE_S))

    def give_up(self, reason: str) -> NoReturn:
        self.leave(reason)
        self._give_up(reason)

    def leave(self, reason: str) -> None:
        """The other ranks will lose their connection to this one, which is not the script's fault either."""
        self.left_early = True
        write_json(self.round.file("left", self.rank_info.rank), {"reason": reason}, durable=False)

    def why_another_left(self) -> str | None:
        return next((str(note["reason"]) for note in self.round.read("left").values()), None)

    def close(self, stopped: bool) -> None:
        """Rank 0 hosts the store, which the others may still need, unless they are waiting in a collective for it.

        They are if it left early, or if it was `stopped` after its last update and one of them never steps.
        """
        if self.rank_info.rank > 0:
            return
        # This ends a rank that waits for one collective too many. NCCL would wait here for all ranks to do the same.
        if dist.is_initialized() and not self.left_early and self.backend != "nccl":
            dist.destroy_process_group()
        while self.store.add("connected", 0) < self.rank_info.world_size:
            time.sleep(CLOSING_PAUSE_S)
        if self.left_early or (stopped and len(self.round.read("stepped")) < self.rank_info.world_size):
            return
        while len(self.round.read("done")) < self.rank_info.world_size and not self.why_another_left():
            time.sleep(CLOSING_PAUSE_S)
