"""What a rank of a script has once it is set up, whether or not the recorder is to watch it."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

from sweepgrad.audit.live.logbook import Logbook
from sweepgrad.audit.rendezvous import Rendezvous
from sweepgrad.folder import readings
from sweepgrad.folder.files import Json
from sweepgrad.folder.round import Heartbeat
from sweepgrad.folder.store import CellFolder
from sweepgrad.spec.cell import Cell


@dataclass(frozen=True)
class Rank:
    cell: Cell
    folder: CellFolder
    rendezvous: Rendezvous
    heartbeat: Heartbeat
    own_files: list[Path]
    claimed: int  # the GPUs that the script is shown
    real: int  # those that the node has
    attempt: int  # above 0 if the cell goes on after an interruption

    def open_a_book(self, where: Callable[[], Json]) -> Logbook:
        file = readings.file(self.folder, self.attempt, self.heartbeat.rank)
        return Logbook(file, self.heartbeat, self.cell.last_update, where)


@dataclass(frozen=True)
class Ran:
    device: torch.device | None  # of the model
    reached_its_steps: bool
    report: Json  # for the supervisor
