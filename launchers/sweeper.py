"""Expand the grid and hand all of it to the launcher.

Hydra's basic sweeper builds any grid however large, and composes every cell once just to check it, at up to 0.2 s each.
"""

import itertools
import math
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.plugins import Plugins
from hydra.plugins.sweeper import Sweeper
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig, ListConfig

from sweepgrad.config.overrides import parse
from sweepgrad.errors import BadInput

MOST_CELLS = 10_000


class GridSweeper(Sweeper):
    def __init__(self, params: Any = None) -> None:
        listed = {
            k: ",".join(map(str, v)) if isinstance(v, list | ListConfig) else v for k, v in (params or {}).items()
        }
        self.params = [f"{key}={value}".strip() for key, value in listed.items()]

    def setup(self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig) -> None:
        self.hydra_context, self.config = hydra_context, config
        self.launcher = Plugins.instance().instantiate_launcher(hydra_context, task_function, config)

    def sweep(self, arguments: list[str]) -> Any:
        assert self.hydra_context is not None and self.launcher is not None
        parser = OverridesParser.create(config_loader=self.hydra_context.config_loader)
        axes: dict[str, list[str]] = {}
        for override in parse([*self.params, *arguments], parser):  # The command line comes last, and wins.
            if not override.is_sweep_override():
                axes[override.key_or_group] = [str(override.input_line)]
            elif not override.is_discrete_sweep():
                raise BadInput(f"{override.input_line} is not a list of values. Name them: a,b,c or range(1,5).")
            else:
                choices = itertools.islice(override.sweep_string_iterator(), MOST_CELLS + 1)
                axes[override.key_or_group] = [f"{override.get_key_element()}={choice}" for choice in choices]
                if not axes[override.key_or_group]:
                    raise BadInput(f"{override.input_line} has no values. Give it at least one.")
        if math.prod(map(len, axes.values())) > MOST_CELLS:
            counts = {key: len(values) for key, values in axes.items() if len(values) > 1}
            sizes = " x ".join(f"{'over ' * (n > MOST_CELLS)}{min(n, MOST_CELLS):,} {key}" for key, n in counts.items())
            raise BadInput(f"The grid ({sizes}) is past the limit of {MOST_CELLS:,} cells. Sweep fewer values.")
        return self.launcher.launch(list(itertools.product(*axes.values())), initial_job_idx=0)
