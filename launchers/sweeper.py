"""Expand the grid and hand all of it to the launcher.

Hydra's basic sweeper builds any grid however large, and composes every cell once just to check it, at up to 0.2 s each.
"""

import itertools
from typing import Any

from hydra.core.plugins import Plugins
from hydra.plugins.sweeper import Sweeper
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig

from sweepgrad.config import axes


class GridSweeper(Sweeper):
    def __init__(self, params: Any = None) -> None:
        self.params = axes.of_params(params)

    def setup(self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig) -> None:
        self.launcher = Plugins.instance().instantiate_launcher(hydra_context, task_function, config)

    def sweep(self, arguments: list[str]) -> Any:
        assert self.launcher is not None
        choices = axes.expand([*self.params, *arguments])
        axes.check_size(choices)
        return self.launcher.launch(list(itertools.product(*choices.values())), initial_job_idx=0)
