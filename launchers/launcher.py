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
from sweepgrad.spec import secrets, values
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
            {line.key_or_group: line.value() for line in map(parsed, lines) if line.key_or_group != "experiment"}
            for lines in job_overrides
        )
        base = {key: value for key, value in grid.plain(self.config).items() if key != "hydra"}
        typed = repr(grid.plain(self.config))  # It holds the overrides too.
        with secrets.of_input(typed, base).kept_out_of_refusals():
            cells, options = grid.read(base, points)
        folder = values.path(names.FOLDER, str(self.config.hydra.sweep.dir))

        from sweepgrad.cli import sweep  # only now, so that a refusal is quick
        from sweepgrad.report import terminal

        command = f"python -m sweepgrad {shlex.join(sys.argv[1:])}"
        request = Request(cells, options, self.keys, folder, command, typed=typed)
        with terminal.hiding(request.secrets), request.secrets.kept_out_of_refusals():
            return sweep.run(request)
