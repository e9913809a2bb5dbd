"""From axes to validated cells. Files are composed once for each choice of options, and each point goes on top."""

import functools
import itertools
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from hydra.core.override_parser.types import RangeSweep

from sweepgrad.config import arguments, axes, files, names, tree
from sweepgrad.config.axes import Axes
from sweepgrad.config.configs import Composed, Configs
from sweepgrad.config.tree import resolved
from sweepgrad.errors import BadInput
from sweepgrad.secrets import hidden as secrets
from sweepgrad.spec import selection, source, values
from sweepgrad.spec.cell import ARGUMENTS, KEYS, Cell
from sweepgrad.spec.keys import keys_of, read_keys
from sweepgrad.spec.request import Options

OPTIONS = {name.partition(".")[0] for name in keys_of(Options)}
OF_ONE_EXPERIMENT = ("pair", "exclude", "question", "see_also")  # Swept experiments need not agree on these.


@dataclass(frozen=True)
class Subgrid:
    """The part of a grid that has one choice of options."""

    composed: Composed
    axes: Axes  # of keys
    steps: list[list[dict[str, Any]]]  # A point takes one entry of each list. Paired keys share a list.
    swept: tuple[str, ...]  # the keys and groups that have several values, here or in the grid around it

    @functools.cached_property
    def text(self) -> str:
        """All that was asked for, with no ${...} filled in."""
        return repr([self.composed.settings, self.composed.hydra, self.axes])

    def has_group(self, name: str) -> bool:
        return name in self.composed.choices and name not in self.axes


@dataclass(frozen=True)
class Grid:
    cells: list[Cell]
    groups: list[dict[str, Any]]  # for each cell, its option of each swept group
    swept: tuple[str, ...]  # the keys that were given several values
    options: Options
    composed: Composed  # the first cell's
    typed: str  # all that was asked for, before any ${oc.env:...} was filled in
    left_out: int  # points, by `exclude`
    given: frozenset[str]  # as in Request
    interpolated: frozenset[str]  # likewise

    @property
    def how_it_was_asked(self) -> dict[str, Any]:
        """The fields that a Request takes over as they are."""
        return {name: getattr(self, name) for name in ("groups", "swept", "left_out", "given", "interpolated")}


def first_options(typed: Axes) -> dict[str, Any]:
    return {group: axis.values[0] for group, axis in typed.items() if axis.is_group}


def with_those_of_files(typed: Axes, configs: Configs) -> tuple[Composed, Axes]:
    """For the first option of each group that was typed. Hydra's own keys are left out."""
    composed = configs.compose(first_options(typed))
    fixed = {key: axis.values[0] for key, axis in typed.items() if not (axis.is_group or axis.is_endless)}
    around = composed.settings | {key: value for key, value in fixed.items() if "." not in key}
    own = {key: value for key, value in fixed.items() if key.startswith("hydra.sweeper.params")}
    params = tree.find(tree.lay_over({"hydra": composed.hydra}, own), "hydra.sweeper.params")
    params = None if params is tree.ABSENT else params
    if "${" in repr(params):
        params = resolved({"hydra": params}, around)["hydra"]
    every = axes.of_files(composed, params, configs) | typed
    return composed, {key: axis for key, axis in every.items() if not key.startswith("hydra.")}


def subgrids(typed: Axes, configs: Configs, swept: tuple[str, ...] = ()) -> Iterator[Subgrid]:
    """Groups are taken one at a time, since an option may bring axes of its own, as an experiment does."""
    composed, every = with_those_of_files(typed, configs)
    _check_are_lists(every)
    pair = every["pair"].values[0] if "pair" in every else composed.settings["pair"]
    steps = _steps(every, selection.pairs("pair", pair), composed)
    axes.check_size({"+".join(step[0]): step for step in steps})
    undecided = [key for key, axis in every.items() if axis.is_group and (len(axis.values) > 1 or key not in typed)]
    if not undecided:
        swept += tuple(key for key, axis in every.items() if len(axis.values) > 1)
        of_keys = {key: axis for key, axis in every.items() if not axis.is_group}
        composed = _without_overridden_excludes(composed, typed)
        yield Subgrid(composed, of_keys, [step for step in steps if step[0].keys() <= of_keys.keys()], swept)
        return
    group = "experiment" if "experiment" in undecided else undecided[0]
    step = next(step for step in steps if group in step[0])
    for chosen in step:
        narrowed = {key: replace(every[key], values=[value]) for key, value in chosen.items()}
        yield from subgrids(typed | narrowed, configs, swept + (tuple(chosen) if len(step) > 1 else ()))


def _check_are_lists(every: Axes) -> None:
    for key, axis in every.items():
        if isinstance(axis.values[0], RangeSweep):
            raise axes.too_large(f"over {axes.MOST_CELLS:,} {key}")
        if axis.is_endless:
            fix = f"Name them, as in a,b,c or range(1,5), or search it with {names.SWEEPER}=optuna."
            raise BadInput(f"{key}={axis.shown} is not a list of values. {fix}")


def _without_overridden_excludes(composed: Composed, typed: Axes) -> Composed:
    """A ready experiment leaves out cells only to be short, so it gives up the entries that name a typed key."""
    ready, rules = files.experiments().get(str(composed.choices.get("experiment"))), composed.settings["exclude"]
    if not (ready and rules and rules == files.read_yaml(ready).get("exclude")):
        return composed
    kept = [rule for rule in rules if not rule.keys() & typed.keys()]
    return replace(composed, settings=composed.settings | {"exclude": kept or None})


def _steps(every: Axes, pairs: list[list[str]], composed: Composed) -> list[list[dict[str, Any]]]:
    partners = {key: [key] for key in every}
    for typed in pairs:
        keys = [_named(key, every, composed) for key in typed]
        keys = [key for key in keys if key in every and len(every[key].values) > 1]
        together = list(dict.fromkeys(partner for key in keys for partner in partners[key]))
        if len({len(every[key].values) for key in together}) > 1:
            sizes = " and ".join(f"{key} has {len(every[key].values)}" for key in together)
            raise values.refuse(
                "pair",
                ",".join(typed),
                f"paired keys need equally many values, but {sizes}. Even them out, or set pair=none.",
            )
        partners |= dict.fromkeys(together, together)
    return [
        [dict(zip(keys, row, strict=True)) for row in zip(*(every[key].values for key in keys), strict=True)]
        for keys in dict.fromkeys(map(tuple, partners.values()))
    ]


def _named(typed: str, every: Axes, composed: Composed) -> str:
    """The key or group that `pair` means."""
    known = [*every, *composed.choices, *KEYS, *values.leaves(composed.settings)]
    if found := next((key for key in known if values.word(key) == values.word(typed)), None):
        return typed if typed in known else found
    raise BadInput(f"pair names {typed}, which is no key or group of this sweep.{values.suggestion(typed, known)}")


def read(some: Iterable[Subgrid], configs: Configs, parameters: arguments.Parameters = source.parameters) -> Grid:
    """The cells, and the options that hold for all of them."""
    every, size = _within_the_limit(some)
    swept = tuple(dict.fromkeys(key for subgrid in every for key in subgrid.swept))
    groups = [key for key in swept if any(subgrid.has_group(key) for subgrid in every)]
    typed = "".join(subgrid.text for subgrid in every)
    parameters, left_out = functools.cache(parameters), _LeftOut(configs)
    cells, chosen, options = [], [], []
    for subgrid in every:
        given = [subgrid.composed.settings, *({key: axis.values} for key, axis in subgrid.axes.items())]
        with secrets.of_input(typed, given).kept_out_of_refusals():
            _check(subgrid, every[0].composed, configs)
            for cell, own in _cells(subgrid, parameters, left_out):
                cells.append(cell)
                chosen.append({group: subgrid.composed.choices.get(group) for group in groups})
                if own not in options:
                    options.append(own)
    left_out.check()
    if not cells and size == 1 and swept:  # a trial of a search
        raise BadInput(f"exclude leaves out these values of {', '.join(swept)}.")
    if not cells:
        raise BadInput("exclude leaves out every cell. Narrow it, or set exclude=none.")
    return Grid(
        cells=cells,
        groups=chosen,
        swept=tuple(arguments.name_in_a_cell(key) for key in swept if key not in groups),
        options=_shared(options),
        composed=every[0].composed,
        typed=typed,
        left_out=size - len(cells),
        given=_keys_given(every),
        interpolated=_keys_interpolated(every),
    )


def _within_the_limit(some: Iterable[Subgrid]) -> tuple[list[Subgrid], int]:
    """All of them, and their number of points. None is composed once there are too many."""
    every, size = [], 0
    for subgrid in some:
        every.append(subgrid)
        size += math.prod(map(len, subgrid.steps))
        if size > axes.MOST_CELLS:
            raise axes.too_large(" x ".join(dict.fromkeys(subgrid.swept)))
    return every, size


def _keys_given(every: list[Subgrid]) -> frozenset[str]:
    return frozenset(key for subgrid in every for key in (*subgrid.composed.given, *subgrid.axes) if key in KEYS)


def _keys_interpolated(every: list[Subgrid]) -> frozenset[str]:
    if not any("${" in subgrid.text for subgrid in every):
        return frozenset()
    settings = repr([[subgrid.composed.settings, subgrid.axes] for subgrid in every])
    return frozenset(key for key in KEYS if tree.refers_to(settings, key))


def _check(subgrid: Subgrid, first: Composed, configs: Configs) -> None:
    composed = subgrid.composed
    for group, option in composed.choices.items():
        if option == "???":
            options = ", ".join(configs.options(group))
            raise BadInput(f"{group} must be chosen. Add {group}=OPTION, with one of {options}.")
    ours, theirs = _of_the_sweep(composed), _of_the_sweep(first)
    if differing := [key for key in ours | theirs if ours.get(key) != theirs.get(key)]:
        fix = "Run them one at a time."
        raise BadInput(f"{differing[0]} holds for the whole sweep, but the swept options differ in it. {fix}")
    for key, axis in subgrid.axes.items():
        if key not in names.NAMES and tree.find(composed.settings, key) is tree.ABSENT:
            _check_new_key(key, axis, subgrid)


def _check_new_key(key: str, axis: axes.Axis, subgrid: Subgrid) -> None:
    """For one that neither sweepgrad nor the config has."""
    composed, meant = subgrid.composed, names.TASK_ARGUMENT + key
    is_an_argument = tree.find(composed.settings, meant) is not tree.ABSENT
    if is_an_argument and not tree.refers_to(subgrid.text, key.partition(".")[0]):
        raise BadInput(f"{key}={axis.shown}: there is no key {key}. Did you mean {meant}?")
    if axis.adds:
        return
    if axis.values[0] is tree.ABSENT:
        raise BadInput(f"~{key}: the config has no such key to remove.")
    parent, _, name = key.rpartition(".")
    beside = tree.find(composed.settings, parent) if parent else None
    if isinstance(beside, dict) and parent not in (*ARGUMENTS, "wandb"):
        hint = values.suggestion(name, map(str, beside))
        if hint or not key.startswith(names.ARGUMENTS):
            raise BadInput(f"{key}: {parent} has no {name} in this config.{hint} To add it, write +{key}=VALUE.")
    if not key.startswith(names.ARGUMENTS):
        raise names.no_such_key(key, axis.values, [*composed.settings, *composed.choices])


def _of_the_sweep(composed: Composed) -> dict[str, Any]:
    keys = values.leaves(composed.hydra, "hydra.", dotted=True) | composed.choices
    return {key: value for key, value in keys.items() if key.startswith("hydra") and ".sweeper.params" not in key}


def _cells(subgrid: Subgrid, parameters: arguments.Parameters, left_out: "_LeftOut") -> Iterator[tuple[Cell, Options]]:
    composed = subgrid.composed
    hydra = {"hydra": {"runtime": {"cwd": os.getcwd(), "choices": composed.choices}, "job": {"name": "sweepgrad"}}}
    is_read = functools.cache(lambda name: tree.refers_to(subgrid.text, name))
    seen: dict[str, Any] = {}
    for parts in itertools.product(*subgrid.steps):
        point = {key: value for part in parts for key, value in part.items()}
        settings = resolved(tree.lay_over(composed.settings, {key: point[key] for key in subgrid.axes}), hydra, seen)
        options = read_keys(Options, {key: settings.pop(key) for key in OPTIONS & set(settings)})
        keys = arguments.settled(settings, is_read, parameters)
        # First as typed, since a cell may be left out because it is not valid. Then with what follows from the rest.
        if not left_out.has(options.exclude, settings | keys, composed):
            cell = Cell.read(keys)
            if not left_out.has(options.exclude, settings | vars(cell), composed):
                yield cell, options


def _shared(options: Sequence[Options]) -> Options:
    first = options[0]
    differing = [key for key, value in vars(first).items() if any(getattr(other, key) != value for other in options)]
    if swept := [key for key in differing if key not in OF_ONE_EXPERIMENT]:
        raise BadInput(f"{swept[0]} holds for the whole sweep, so it cannot be swept. Give it one value.")
    unset: dict[str, Any] = dict.fromkeys(differing)
    return replace(first, **unset)


class _LeftOut:
    """Matches points against `exclude`, and notes the names in it that no point has."""

    def __init__(self, configs: Configs) -> None:
        self.configs = configs
        self.found: dict[str, bool] = {}
        self._rules = functools.cache(self._read)

    def has(self, exclude: str | None, settings: dict[str, Any], composed: Composed) -> bool:
        matches = [
            [self._matches(key, axis, settings, composed) for key, axis in rule.items()]
            for rule in self._rules(exclude)
        ]
        return any(map(all, matches))

    def check(self) -> None:
        for key, found in self.found.items():
            if not found:
                hint = values.suggestion(key, KEYS)
                raise BadInput(f"exclude names {key}, which is no key or group of any cell.{hint}")

    def _read(self, exclude: str | None) -> list[Axes]:
        try:
            rules = [axes.read(lines, self.configs) for lines in selection.combinations("exclude", exclude)]
            return [{key: _cleaned(key, axis) for key, axis in rule.items()} for rule in rules]
        except BadInput as error:
            raise BadInput(f"In exclude: {error}") from None

    def _matches(self, key: str, axis: axes.Axis, settings: dict[str, Any], composed: Composed) -> bool:
        if axis.is_group:
            places = [option for group, option in composed.choices.items() if key in (group, group.partition("@")[0])]
            return any(option in axis.values for option in places or [None])
        value = tree.find(settings, key)
        self.found[key] = self.found.get(key, False) or value is not tree.ABSENT
        return _cleaned(key, axes.Axis([value])).values[0] in axis.values


def _cleaned(key: str, axis: axes.Axis) -> axes.Axis:
    if axis.is_group or key not in KEYS:
        return axis
    return replace(axis, values=[KEYS[key].read(key, value) for value in axis.values])
