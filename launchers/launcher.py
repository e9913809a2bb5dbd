"""What both launchers share: turn Hydra's jobs into cells, and run them as one sweep."""

import functools
import re
import shlex
import sys
from collections.abc import Sequence
from typing import Any

from hydra.plugins.launcher import Launcher
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig

from sweepgrad.config import grid, names
from sweepgrad.config.overrides import parse
from sweepgrad.spec import secrets, values
from sweepgrad.spec.launchers import read_launcher
from sweepgrad.spec.request import Request


class SweepLauncher(Launcher):
    name: str

    def __init__(self, **config: Any) -> None:
        """Its keys are read in `launch`, with Hydra's other keys at hand."""

    def setup(self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig) -> None:
        self.config, self.carry_out = config, task_function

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
            keys = read_launcher(self.name, self._keys())
        folder = values.path(names.FOLDER, str(self.config.hydra.sweep.dir))

        from sweepgrad.report import terminal  # only now, so that a refusal is quick

        command = f"python -m sweepgrad {shlex.join(sys.argv[1:])}"
        request = Request(cells, options, keys, folder, command, typed=typed)
        with terminal.hiding(request.secrets), request.secrets.kept_out_of_refusals():
            for key in _without_effect(self.config.hydra):
                terminal.warn(f"hydra.{key} has no effect: cells run in the working directory, and write to cells/ID.")
            return self.carry_out(request)

    def _keys(self) -> dict[str, Any]:
        job = self.config.hydra.job
        for name, value in grid.plain(job.env_set).items():
            if re.search(r"(?<!\\)\$\{(?!oc\.env:|hydra\.sweep\.dir})", str(value)):
                fix = "cells share their ranks' processes, so it cannot follow the cell. Give it one value."
                raise values.refuse(f"hydra.job.env_set.{name}", value, fix)
        # Jobs inherit the environment, and so need no env_copy.
        variables = {name: job.env_set[name] for name in job.env_set if name not in job.env_copy}
        keys = grid.plain(self.config.hydra.launcher, resolve=True)
        del keys["_target_"]
        return keys | {"env_set": variables | values.mapping("hydra.launcher.env_set", keys["env_set"])}


def _without_effect(hydra: DictConfig) -> list[str]:
    """Hydra's keys for a job's folder, which users may expect to hold for a cell."""
    own = {"job.chdir": hydra.job.chdir, "sweep.subdir": grid.plain(hydra.sweep)["subdir"] != "${hydra.job.num}"}
    return [key for key, is_set in own.items() if is_set]
