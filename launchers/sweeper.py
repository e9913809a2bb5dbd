"""Expand the grid and hand all of it to the launcher. It also does the work of hydra/sweeper=basic.

Hydra's basic sweeper builds any grid however large, and composes every cell once just to check it, at up to 0.2 s each.
"""

from typing import Any

from hydra.core.plugins import Plugins
from hydra.plugins.sweeper import Sweeper
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig

from sweepgrad.config import axes, grid
from sweepgrad.config.configs import Configs


class GridSweeper(Sweeper):
    def __init__(self, params: Any = None, max_batch_size: int | None = None) -> None:
        """`params` are read for each choice of options, since swept experiments each have their own."""

    def setup(self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig) -> None:
        assert isinstance(hydra_context.config_loader, Configs)
        self.configs = hydra_context.config_loader
        self.ours: Any = Plugins.instance().instantiate_launcher(hydra_context, task_function, config)

    def sweep(self, arguments: list[str]) -> Any:
        """Returns the sweep's exit status: its results are files, not Hydra's JobReturns."""
        return self.ours.run(grid.read(grid.subgrids(axes.read(arguments, self.configs), self.configs), self.configs))
