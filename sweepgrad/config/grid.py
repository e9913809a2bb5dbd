"""From the points of a grid to validated cells."""

import copy
from collections.abc import Iterable, Mapping
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from sweepgrad.errors import BadInput
from sweepgrad.spec import values
from sweepgrad.spec.cell import Cell
from sweepgrad.spec.keys import keys_of, read_keys
from sweepgrad.spec.request import Options

OPTIONS = {name.partition(".")[0] for name in keys_of(Options)}


def read(base: Mapping[str, Any], points: Iterable[Mapping[str, Any]]) -> tuple[list[Cell], Options]:
    """The cells, and the options that hold for all of them. Each point gives values by their dotted keys.

    Composing a config takes Hydra a tenth of a second. So it is done once, for `base`, and each point goes on top.
    """
    cells: list[Cell] = []
    first: Options | None = None
    for point in points:
        settings = resolved(lay_over(base, point))
        options = read_keys(Options, {key: settings.pop(key) for key in OPTIONS & set(settings)})
        first = first or options
        for key in (key for key, value in vars(options).items() if value != getattr(first, key)):
            raise BadInput(f"{key} holds for the whole sweep, so it cannot be swept. Give it one value.")
        cells.append(Cell.read(settings))
    assert first is not None
    return cells, first


def lay_over(base: Mapping[str, Any], point: Mapping[str, Any]) -> dict[str, Any]:
    settings = copy.deepcopy(dict(base))
    for key, value in point.items():
        *parents, name = key.split(".")
        place = settings
        for parent in parents:
            if not isinstance(place.get(parent), dict | None):
                raise values.refuse(parent, place[parent], f"{key} is set too. Write each as {parent}.NAME=VALUE.")
            place[parent] = dict(place.get(parent) or {})
            place = place[parent]
        place[name] = value
    return settings


def resolved(settings: dict[str, Any]) -> dict[str, Any]:
    """With each ${...} filled in."""
    if "${" not in repr(settings):
        return settings
    try:
        return plain(OmegaConf.create(settings), resolve=True)
    except OmegaConfBaseException as error:
        raise BadInput(f"{error.full_key} cannot be filled in: {str(error).splitlines()[0]}.") from None


def plain(config: Any, resolve: bool = False) -> dict[str, Any]:
    container = OmegaConf.to_container(config, resolve=resolve)
    assert isinstance(container, dict)
    return {str(key): value for key, value in container.items()}
