"""hydra/sweeper=optuna: the values that it may draw, its settings, and the cell that each of its trials stands for."""

import importlib.metadata
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from hydra.core.override_parser.types import IntervalSweep, RangeSweep
from omegaconf import OmegaConf

from sweepgrad.analysis import best
from sweepgrad.config import axes, grid, names, tree
from sweepgrad.config.axes import Axis
from sweepgrad.config.compose import Composer
from sweepgrad.config.overrides import as_hydra_reads
from sweepgrad.errors import BadInput
from sweepgrad.spec import values
from sweepgrad.spec.cell import KEYS
from sweepgrad.spec.keys import read_keys
from sweepgrad.spec.request import Options

NOT_WITH_OPTUNA = {
    "pair": "it draws each key by itself. Put values that belong together into a config group.",
    "baseline": "it may never draw that cell. Run the baseline as a sweep of its own, and use `sweepgrad compare`.",
    "detach": "it draws new values from the results so far, so this command must keep running.",
}


class OptunaSpace:
    def __init__(self, composer: Composer) -> None:
        """Sets the sweeper's keys in the composer's config. Raises BadInput before anything is drawn."""
        self.composer, self.sweeper = composer, composer.config.hydra.sweeper
        self.axes = grid.with_those_of_files(composer.typed, composer.configs)[1]
        self.drawn = {key: axis for key, axis in self.axes.items() if axis.is_swept}
        self._check_axes()
        given = tree.plain(OmegaConf.masked_copy(composer.config, list(grid.OPTIONS)), resolve=True)
        self.options = read_keys(Options, given)
        for key, why in NOT_WITH_OPTUNA.items():
            if getattr(self.options, key):
                raise BadInput(f"{key} does not go with {names.SWEEPER}=optuna: {why}")
        self.metric, self.way = self._objective()
        self._set_keys()

    @property
    def lines(self) -> list[str]:
        """For the sweeper. It draws only numbers and text, so it gets any other value as the text that spells it."""

        def choices(axis: Axis) -> str:
            return ",".join(
                Axis.written(value if _can_be_drawn(value) else Axis.written(value)) for value in axis.values
            )

        return [f"{key}={axis.spread or choices(axis)}" for key, axis in self.drawn.items()]

    def trial(self, lines: Sequence[str]) -> grid.Grid:
        """A grid of one cell. Raises BadInput if the values that were drawn make none."""
        configs, drawn = self.composer.configs, {}
        for line in lines:
            key, _, text = line.partition("=")
            if axis := self.drawn.get(key):
                spelled = {Axis.written(value): value for value in axis.values if not _can_be_drawn(value)}
                value = as_hydra_reads(f"key={text}").value()
                drawn[key] = replace(axis, values=[spelled.get(str(value), value)], spread=None)
            else:  # from the sweeper's custom_search_space
                drawn |= axes.read([line], configs)
        found = grid.read(grid.subgrids(self.axes | drawn, configs, tuple(drawn)), configs)
        if len(found.cells) > 1:
            raise BadInput(
                f"{' '.join(lines)} brings lists of its own, and a trial is one cell. Give those keys a value."
            )
        return replace(found, options=replace(found.options, best_by=f"{self.way}:{self.metric}"))

    def _check_axes(self) -> None:
        if not (self.drawn or self.sweeper.search_space or self.sweeper.custom_search_space):
            raise BadInput("Optuna has nothing to search. Give it values to draw from, as in 'lr=interval(0.001,0.1)'.")
        for key, axis in self.drawn.items():
            if key == "experiment" or key.partition(".")[0] in grid.OPTIONS:
                raise BadInput(f"{key} holds for the whole search, so it cannot be drawn. Give it one value.")
            _check_ends(key, axis)

    def _objective(self) -> tuple[str, str]:
        if self.options.best_by is None:
            raise BadInput("Optuna needs a held-out metric to improve. Add best_by=max:NAME or best_by=min:NAME.")
        metric, way = best.target(self.options.best_by)
        if (typed := self._own("direction")) is not tree.ABSENT:
            spellings = {"min": "minimize", "max": "maximize"}
            read = values.choice(*spellings.values(), also=spellings, hint=" There is one metric, which best_by names.")
            said = read("hydra.sweeper.direction", str(typed)).removesuffix("imize")
            if way not in (None, said):
                fix = f"best_by={self.options.best_by} says the opposite. Write best_by={said}:{metric} if you mean it."
                raise values.refuse("hydra.sweeper.direction", typed, fix)
            return metric, said
        if way is None:
            fix = f"Optuna must know which way is better. Write best_by=max:{metric} or best_by=min:{metric}."
            raise values.refuse("best_by", self.options.best_by, fix)
        return metric, way

    def _own(self, name: str) -> Any:
        """What the user has set a key of the sweeper to, as opposed to its default."""
        typed = self.composer.typed.get(f"hydra.sweeper.{name}")
        return typed.values[0] if typed else tree.find(self.composer.composed.hydra, f"sweeper.{name}")

    def _set_keys(self) -> None:
        sweeper = self.sweeper
        sweeper.params, sweeper.direction = None, f"{self.way}imize"
        for name in ("n_trials", "n_jobs"):
            values.integer(1, axes.MOST_CELLS)(f"hydra.sweeper.{name}", sweeper[name])
        if self._own("max_failure_rate") is tree.ABSENT:
            sweeper.max_failure_rate = 1.0
        if not 0 <= sweeper.max_failure_rate <= 1:
            raise values.refuse("hydra.sweeper.max_failure_rate", sweeper.max_failure_rate, "use a share from 0 to 1.")
        if sweeper.storage and not importlib.metadata.version("SQLAlchemy").startswith("1."):
            raise BadInput(
                "hydra.sweeper.storage needs SQLAlchemy 1, which the plugin's Optuna was written for. Run pip install "
                "'SQLAlchemy<2' alembic, or remove it: the same command into the same folder resumes without it."
            )
        if self.options.dry_run:
            sweeper.storage = None
        # The same command then draws the same values, and so resumes. A stored study goes on with new ones instead.
        if sweeper.storage is None and "seed" in sweeper.sampler and sweeper.sampler.seed is None:
            sweeper.sampler.seed = 0


def _check_ends(key: str, axis: Axis) -> None:
    """Of an interval or a range; of a list, every value."""
    ends, first = axis.values, axis.values[0]
    if isinstance(first, IntervalSweep):
        ends = [first.start, first.end]
        start, end = ends
        if not -axes.ENDLESS <= start <= end < axes.ENDLESS or ("log" in first.tags and start <= 0):
            fix = "give it two finite numbers, the lower one first. On a log scale both must be above 0."
            raise values.refuse(key, axis.shown, fix)
    elif isinstance(first, RangeSweep):
        ends = [first.start, first.stop]
    if key in KEYS and not axis.is_group:
        clean = [KEYS[key].read(key, end) for end in ends]
        if isinstance(first, IntervalSweep) and isinstance(first.start, float) and isinstance(clean[0], int):
            raise values.refuse(key, axis.shown, "it is a whole number, so write int(interval(LOW,HIGH)).")


def _can_be_drawn(value: Any) -> bool:
    return isinstance(value, int | float | str)
