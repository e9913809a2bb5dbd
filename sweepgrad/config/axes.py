"""The axes of a grid: each swept key with its values. A grid that is too large is refused before it is built."""

import math
from collections.abc import Iterable, Mapping, Sized
from typing import Any

from hydra.core.override_parser.types import Override, RangeSweep, ValueType
from omegaconf import ListConfig

from sweepgrad.config.overrides import parse
from sweepgrad.errors import BadInput

MOST_CELLS = 10_000


def of_params(params: Mapping[Any, Any] | None) -> list[str]:
    """The overrides that stand under hydra.sweeper.params."""
    return [
        f"{key}={','.join(map(str, value)) if isinstance(value, list | ListConfig) else value}"
        for key, value in (params or {}).items()
    ]


def expand(lines: Iterable[str]) -> dict[str, list[str]]:
    """For each key, an override for each of its values. Of two lines with one key, the later wins."""
    overrides = {override.key_or_group: override for override in parse(lines)}
    return {key: _choices(override) for key, override in overrides.items()}


def _choices(override: Override) -> list[str]:
    line = str(override.input_line)
    if not override.is_sweep_override():
        return [line]
    if not override.is_discrete_sweep() or override.value_type is ValueType.GLOB_CHOICE_SWEEP:
        raise BadInput(f"{line} is not a list of values. Name them: a,b,c or range(1,5).")
    if isinstance(sweep := override.value(), RangeSweep):
        start, stop, step = sweep.start or 0, sweep.stop or 0, sweep.step
        if step == 0 or not all(abs(number) < 1e300 for number in (start, stop, step)):
            raise BadInput(f"{line} would never end. Give the range finite numbers, and a step that is not 0.")
        if (stop - start) / step > MOST_CELLS:
            raise too_large(f"over {MOST_CELLS:,} {override.key_or_group}")
    if choices := [f"{override.get_key_element()}={choice}" for choice in override.sweep_string_iterator()]:
        return choices
    raise BadInput(f"{line} has no values. Give it at least one.")


def check_size(axes: Mapping[str, Sized]) -> None:
    if math.prod(map(len, axes.values())) > MOST_CELLS:
        raise too_large(" x ".join(f"{len(values):,} {key}" for key, values in axes.items() if len(values) > 1))


def too_large(sizes: str) -> BadInput:
    return BadInput(f"The grid ({sizes}) is past the limit of {MOST_CELLS:,} cells. Sweep fewer values.")
