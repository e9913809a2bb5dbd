"""The axes of a grid: each key or group with its values. A grid that is too large is refused before it is built."""

import math
from collections.abc import Iterable, Mapping, Sized
from dataclasses import dataclass, replace
from typing import Any

from hydra.core.override_parser.types import Glob, IntervalSweep, Override, RangeSweep

from sweepgrad.config import names, tree
from sweepgrad.config.configs import Composed, Configs
from sweepgrad.config.overrides import as_hydra_reads, parse
from sweepgrad.errors import BadInput
from sweepgrad.spec import values
from sweepgrad.spec.cell import ARGUMENTS, KEYS

MOST_CELLS = 10_000
ENDLESS = 1e300  # An end of a range counts as infinite from here, since its length could overflow a float.


@dataclass(frozen=True)
class Axis:
    """Most have one value."""

    values: list[Any]
    is_group: bool = False
    adds: bool = False  # It was typed with a +, so the config need not have the key.
    spread: str | None = None  # an interval() or a range(), as it was typed

    @property
    def is_endless(self) -> bool:
        """Then its one value is an interval, or a range past the limit. Only Optuna can draw from those."""
        return isinstance(self.values[0], IntervalSweep | RangeSweep)

    @property
    def is_swept(self) -> bool:
        return len(self.values) > 1 or self.is_endless

    @property
    def shown(self) -> str:
        return self.spread or ",".join(map(self.written, self.values))

    @staticmethod
    def written(value: Any) -> str:
        """As an override, in which a ${...} is still to be filled in."""
        return values.as_override(value, interpolating=True)


Axes = dict[str, Axis]


def read(lines: Iterable[str], configs: Configs) -> Axes:
    """Of two lines with one key, the later wins. Only `exclude` and `pair` add up."""
    found: Axes = {}
    for override in parse(lines):
        typed = override.get_key_element()
        key, axis = of(typed.lstrip("+~"), _values(override, configs), configs, typed.startswith("+"))
        if (override.is_range_sweep() or override.is_interval_sweep()) and not axis.is_group:
            axis = replace(axis, spread=str(override.input_line).partition("=")[2])
        if key in ("exclude", "pair") and key in found:
            both = (names.DECLARED[key].read(key, one.values[0]) for one in (found[key], axis))
            axis = Axis([";".join(filter(None, both))])
        found[key] = axis
    return found


def of(key: str, choices: list[Any], configs: Configs, adds: bool) -> tuple[str, Axis]:
    """The key or group in its own spelling, and its axis."""
    group, removes = _group_meant(key, choices, configs), choices[0] is tree.ABSENT
    if Axis(choices).is_swept and key.startswith(("hydra.", "hydra/")):
        raise BadInput(f"{key} holds for the whole sweep, so it cannot be swept. Give it one value.")
    if removes and group in (names.LAUNCHER, names.SWEEPER):
        raise BadInput(f"~{key}: a sweep needs one. Leave it out to get the default.")
    if group and not isinstance(choices[0], dict):
        return group, Axis([None if c is tree.ABSENT else configs.option(group, c) for c in choices], is_group=True)
    if "/" in key.partition(".")[0] or "@" in key:
        raise _no_such_group(key, configs)
    if removes and key in names.NAMES:
        raise BadInput(f"~{key}: sweepgrad's keys cannot be removed. Give it a value instead, such as {key}=null.")
    if key == "wandb" and not isinstance(choices[0], dict | None):  # wandb=off
        key = "wandb.mode"
    return key, Axis(choices, adds=adds)


def _group_meant(key: str, choices: list[Any], configs: Configs) -> str | None:
    """A group may have the name of a key, as `optimizer` often does. Then the values say which is meant."""
    group = configs.group(key)
    if not group or key not in names.NAMES or key == "experiment":
        return group
    return group if any(choice is tree.ABSENT or configs.has_option(group, choice) for choice in choices) else None


def _no_such_group(key: str, configs: Configs) -> BadInput:
    typed_parent = key.rpartition("/")[0]
    hint = values.suggestion(key, configs.subgroups(configs.group(typed_parent) or typed_parent))
    hint = hint or " Its options go in DIR/GROUP/, with --config-dir DIR."
    return BadInput(f"There is no config group {key.partition('@')[0]}.{hint}")


def of_files(composed: Composed, params: Any, configs: Configs) -> Axes:
    """Those under hydra.sweeper.params, and a key's list: `world_size: [1, 2]` or `world_size: 1,2`."""
    listed = {
        key: value
        for key, value in composed.settings.items()
        if key in KEYS and key not in (*ARGUMENTS, "watch")
        if isinstance(value, list)
        or (isinstance(value, str) and "," in value and "${" not in value and not KEYS[key].text)
    }
    return read([*lines_of(listed), *lines_of(params)], configs)


def lines_of(params: Any) -> list[str]:
    if not isinstance(params, Mapping | None):
        raise BadInput("Write what is under hydra.sweeper.params as key: value lines, with no dashes.")

    def text(value: Any) -> str:
        if isinstance(value, list):
            return Axis(value).shown if value else "[]"
        return value if isinstance(value, str) else Axis.written(value)

    return [f"{key}={text(value)}" for key, value in values.leaves(params or {}, dotted=True).items()]


def _values(override: Override, configs: Configs) -> list[Any]:
    line, sweep = str(override.input_line), override.value()
    if override.is_delete():
        return [tree.ABSENT]
    if not override.is_sweep_override() or override.is_interval_sweep():
        return [sweep]
    if isinstance(sweep, Glob):
        if not (group := configs.group(override.key_or_group)):
            raise BadInput(f"{line}: glob() picks from a config group, and this is none. Name the values: a,b,c.")
        if chosen := sweep.filter(configs.options(group)):
            return list(chosen)
        raise BadInput(f"{line} matches none of {', '.join(configs.options(group))}.")
    if isinstance(sweep, RangeSweep):
        start, stop, step = sweep.start or 0, sweep.stop or 0, sweep.step
        if step == 0 or not all(abs(number) < ENDLESS for number in (start, stop, step)):
            raise BadInput(f"{line} would never end. Give the range finite numbers, and a step that is not 0.")
        if (stop - start) / step > MOST_CELLS:
            return [sweep]
        choices: list[Any] = list(override.sweep_iterator())
    else:
        choices = [as_hydra_reads(f"key={choice}").value() for choice in override.sweep_string_iterator()]
    if not choices:
        raise BadInput(f"{line} has no values. Give it at least one.")
    return choices


def check_size(axes: Mapping[str, Sized]) -> None:
    if math.prod(map(len, axes.values())) > MOST_CELLS:
        raise too_large(" x ".join(f"{len(values):,} {key}" for key, values in axes.items() if len(values) > 1))


def too_large(sizes: str) -> BadInput:
    return BadInput(f"The grid ({sizes}) is past the limit of {MOST_CELLS:,} cells. Sweep fewer values.")
