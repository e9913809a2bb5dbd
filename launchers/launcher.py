"""What both launchers share: turn Hydra's jobs into cells, and run them as one sweep."""

import functools
import shlex
import sys
from collections.abc import Sequence
from typing import Any

from hydra.plugins.launcher import Launcher
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig, OmegaConf

from sweepgrad.config import grid, names
from sweepgrad.config.overrides import parse
from sweepgrad.spec import values
from sweepgrad.spec.launchers import read_launcher
from sweepgrad.spec.request import Request


class SweepLauncher(Launcher):
    name: str

    def __init__(self, **config: Any) -> None:
        self.keys = read_launcher(self.name, grid.plain(OmegaConf.create(config), resolve=True))

    def setup(self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig) -> None:
        self.config = config

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> Any:
        """Returns the sweep's exit status: its results are files, not Hydra's JobReturns."""
        parsed = functools.cache(lambda line: parse([line])[0])
        points = (
            {typed.key_or_group: typed.value() for typed in map(parsed, lines) if typed.key_or_group != "experiment"}
            for lines in job_overrides
        )
        base = {key: value for key, value in grid.plain(self.config).items() if key != "hydra"}
        cells, options = grid.read(base, points)
        folder = values.path(names.FOLDER, str(self.config.hydra.sweep.dir))

        from sweepgrad.cli import sweep  # only now, so that a refusal is quick

        return sweep.run(Request(cells, options, self.keys, folder, f"python -m sweepgrad {shlex.join(sys.argv[1:])}"))
