"""Hydra's jobs, as cells."""

import copy
from collections.abc import Sequence
from typing import Any

from hydra.core.override_parser.types import Override
from omegaconf import DictConfig, OmegaConf

from sweepgrad.config.compose import CONF
from sweepgrad.config.overrides import OPTIONS, parse
from sweepgrad.errors import BadInput
from sweepgrad.spec import values
from sweepgrad.spec.cell import READERS, Cell


class Grid:
    """Composing takes Hydra a tenth of a second, so it is done once, and each job's plain values are laid over it."""

    def __init__(self, config: DictConfig) -> None:
        self._base = {key: value for key, value in _plain(config).items() if key != "hydra"}
        self._parsed: dict[str, Override] = {}

    def read(self, jobs: Sequence[Sequence[str]]) -> tuple[list[Cell], dict[str, Any]]:
        """The cells, and the options that hold for all of them."""
        cells: list[Cell] = []
        options: dict[str, Any] = {}
        for lines in jobs:
            settings = self._settings(lines)
            given = {key: settings.pop(key) for key in OPTIONS}
            for key, value in values.read_all(OPTIONS, given).items():
                if options.setdefault(key, value) != value:
                    raise BadInput(f"{key} holds for the whole sweep, so it cannot be swept. Give it one value.")
            cells.append(Cell.read(settings))
        return cells, options

    def defaults(self) -> Cell:
        config = OmegaConf.load(CONF / "config.yaml")
        return Cell.read({key: value for key, value in _plain(config).items() if key in READERS})

    def _settings(self, lines: Sequence[str]) -> dict[str, Any]:
        self._parsed |= {line: parse([line])[0] for line in lines if line not in self._parsed}
        settings = copy.deepcopy(self._base)
        for override in (self._parsed[line] for line in lines):
            *parents, name = override.key_or_group.split(".")
            if override.key_or_group != "experiment":
                place = settings
                for parent in parents:
                    place[parent] = values.mapping(parent, place.get(parent))
                    place = place[parent]
                place[name] = override.value()
        return _plain(OmegaConf.create(settings), resolve=True) if "${" in repr(settings) else settings


def _plain(config: Any, resolve: bool = False) -> dict[str, Any]:
    container = OmegaConf.to_container(config, resolve=resolve)
    assert isinstance(container, dict)
    return {str(key): value for key, value in container.items()}
