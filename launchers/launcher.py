"""What both launchers share: turn Hydra's jobs into cells, and run them as one sweep."""

import shlex
import sys
from collections.abc import Sequence
from typing import Any, cast

from hydra.plugins.launcher import Launcher
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig

from sweepgrad.config.grid import Grid
from sweepgrad.folder.store import Store


class SweepLauncher(Launcher):
    """A subclass is also the sweep's Placement."""

    def setup(self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig) -> None:
        self.config = config

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> Any:
        """Returns the sweep's exit status: its results are files, not Hydra's JobReturns."""
        grid = Grid(self.config)
        cells, options = grid.read(job_overrides)

        from sweepgrad.driver.sweep import Options, Placement, run_sweep  # only now, so that a refusal is quick

        where = [
            line for line in self.config.hydra.overrides.hydra if line.lstrip("+").startswith(("hydra/l", "hydra.l"))
        ]
        command = f"python -m sweepgrad {shlex.join(sys.argv[1:])}"
        store = Store(str(self.config.hydra.sweep.dir))
        return run_sweep(
            cells, grid.defaults(), Options(**options), store, cast(Placement, self), command, shlex.join(where)
        )
