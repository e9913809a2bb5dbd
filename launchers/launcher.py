"""What both launchers share: read Hydra's keys, and run a grid's cells as one sweep."""

import re
import shlex
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from hydra.plugins.launcher import Launcher
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig

from sweepgrad.config import names, tree
from sweepgrad.config.grid import Grid
from sweepgrad.secrets import hidden as secrets
from sweepgrad.spec import values
from sweepgrad.spec.launchers import read_launcher
from sweepgrad.spec.request import Request


class SweepLauncher(Launcher):
    name: str

    def __init__(self, **config: Any) -> None:
        """Its keys are read in `launch`, with Hydra's other keys at hand."""

    def setup(self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig) -> None:
        self.config, self._warnings = config, _without_effect(config.hydra)  # An iterator, so each is given once.
        self.carry_out: Callable[..., Any] = task_function

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> Any:
        """For a sweeper that picks its own points, as Optuna's does. Its task runs each batch of them."""
        return self.carry_out(job_overrides, self.run)

    def run(self, grid: Grid, carry_out: Callable[[Request], Any] | None = None) -> Any:
        config = tree.plain(self.config)
        typed = repr(config) + grid.typed
        with secrets.of_input(typed, config).kept_out_of_refusals():
            keys = read_launcher(self.name, self._keys())
        folder = values.path(names.FOLDER, str(self.config.hydra.sweep.dir))

        from sweepgrad.report import terminal  # only now, so that a refusal is quick

        command = f"python -m sweepgrad {shlex.join(sys.argv[1:])}"
        request = Request(grid.cells, grid.options, keys, folder, command, typed=typed, **grid.how_it_was_asked)
        with terminal.hiding(request.secrets), request.secrets.kept_out_of_refusals():
            for warning in self._warnings:
                terminal.warn(warning)
            return (carry_out or self.carry_out)(request)

    def _keys(self) -> dict[str, Any]:
        job = self.config.hydra.job
        for name, value in tree.plain(job.env_set).items():
            if re.search(r"(?<!\\)\$\{(?!oc\.env:|hydra\.sweep\.dir})", str(value)):
                fix = "cells share their ranks' processes, so it cannot follow the cell. Give it one value."
                raise values.refuse(f"hydra.job.env_set.{name}", value, fix)
        # Jobs inherit the environment, and so need no env_copy.
        variables = {name: job.env_set[name] for name in job.env_set if name not in job.env_copy}
        keys = tree.plain(self.config.hydra.launcher, resolve=True)
        del keys["_target_"]
        return keys | {"env_set": variables | values.mapping("hydra.launcher.env_set", keys["env_set"])}


def _without_effect(hydra: DictConfig) -> Iterator[str]:
    """Warnings for Hydra's keys that users may expect to hold for a cell."""
    own = {"job.chdir": hydra.job.chdir, "sweep.subdir": tree.plain(hydra.sweep)["subdir"] != "${hydra.job.num}"}
    for key in (key for key, is_set in own.items() if is_set):
        yield f"hydra.{key} has no effect: cells run in the working directory, and write to cells/ID."
    if hydra.sweeper.get("max_batch_size"):
        yield (
            "hydra.sweeper.max_batch_size has no effect: hydra.launcher.cells_at_once limits local cells, and on "
            "Slurm hydra.launcher.array_parallelism limits the jobs."
        )
