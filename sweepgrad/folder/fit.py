"""fit.json: into how many micro-batches a reference's batch must be split to fit in memory.

It is on disk because a try may get its process killed.
"""

from __future__ import annotations

from dataclasses import asdict, dataclass

from sweepgrad.folder import history
from sweepgrad.folder.files import read_json, write_json
from sweepgrad.folder.store import CellFolder

PHASE = "fitting"
MOST_FAILURES = 4  # Each starts the reference again, so it is given up after that many.


@dataclass
class Fit:
    fails: int  # the largest number of micro-batches that was too few
    fits: int | None  # the least that was seen to do
    step: int  # the update to try them on: the one that failed
    failures: int  # of training itself, and not of tries
    killed: bool  # One of those was a kill, and not an exception.

    @property
    def settled(self) -> int | None:
        return self.fits if self.fits == self.fails + 1 else None

    @classmethod
    def read(cls, folder: CellFolder) -> Fit | None:
        stored = read_json(folder.fit_file)
        return cls(**stored) if stored else None

    def write(self, folder: CellFolder) -> None:
        write_json(folder.fit_file, asdict(self))


def split_further(folder: CellFolder, batch: int, killed: bool) -> bool:
    """After a reference has run out of memory. False if smaller micro-batches cannot help."""
    fit = Fit.read(folder) or Fit(0, 1, 1, 0, False)
    # A kill after many good updates more likely has another reason, and a checkpoint is worth keeping.
    if not fit.fits or fit.fits >= batch or fit.failures >= MOST_FAILURES or (killed and folder.checkpoints.exists()):
        return False
    step = history.last_row(folder.history_file).get("step", 0) + 1
    # Twice it may be that a later batch was longer. After that, leave room.
    fails = fit.fits if fit.failures < 2 else min(2 * fit.fits, batch) - 1
    Fit(fails, None, step, fit.failures + 1, killed or fit.killed).write(folder)
    if killed:
        folder.too_large_file.touch()
    if step > 1:  # Its probes were of another layout.
        folder.start_over()
    return True
