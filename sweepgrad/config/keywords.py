"""The keywords of `sweepgrad.run`, as a Request. Nothing here touches Hydra's global state: the caller may use it."""

import itertools
import os
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from sweepgrad.config import axes, files, grid, names, sites, tree
from sweepgrad.config.configs import Composed, Configs, at_hand
from sweepgrad.config.functions import Functions, import_path
from sweepgrad.errors import BadInput
from sweepgrad.folder.store import Store
from sweepgrad.spec import values
from sweepgrad.spec.cell import ARGUMENTS, KEYS
from sweepgrad.spec.launchers import Launcher, launcher_overrides, read_launcher
from sweepgrad.spec.request import Request
from sweepgrad.task import Task

LAUNCHER_KEY = "hydra.launcher."
# For the keys whose names cannot be typed as keywords.
KEYWORDS = {
    "dir": names.FOLDER,
    "hydra.run.dir": names.FOLDER,
    "launcher": names.LAUNCHER,
    **{name.replace(".", "_"): name for name in names.DECLARED if "." in name},
}
FOLDERS = ("config_path", "config_dir")
GROUPS = {"wandb": "wandb.", "launcher_args": LAUNCHER_KEY}  # A dict of these sets the keys with that prefix.


def read(keywords: Mapping[str, Any], first_word: str = "-m") -> tuple[Request, Functions]:
    """Writes nothing. The Functions must be put on disk before the request is run.

    `first_word` starts the arguments of the command that does the same from a shell.
    """
    given = dict(_named(keywords))
    where = files.where({key: given.pop(key, None) for key in FOLDERS}, given.pop("config_name", None))
    configs = at_hand(where.folders, where.name)
    if given.get("task") is not None and isinstance(given.get("script"), str):
        raise BadInput(
            f"task and script={given['script']} were both given, but a cell runs only one. Remove the other."
        )
    launcher_name = given.pop(names.LAUNCHER, None)
    launcher_name = launcher_name and sites.choose("launcher", launcher_name, configs.sites)
    folder, launcher_keys = given.pop(names.FOLDER, None), _take(given, LAUNCHER_KEY)
    own = {key: _axis(key.lstrip("+"), value, configs) for key, value in given.items()}
    without_functions = {key: choices for key, choices in own.items() if not any(map(_is_function, choices))}
    composed = configs.compose(grid.first_options(_axes(without_functions, configs)))
    if (sweeper := composed.choices[names.SWEEPER]) not in ("grid", "basic"):
        raise BadInput(f"{names.SWEEPER}={sweeper} is for the command line only. Run this config from there.")
    name = launcher_name or str(composed.choices[names.LAUNCHER])
    kind, site = sites.read(name, configs.sites)
    folder = _folder(folder, composed)
    launcher = _launcher(kind, site, launcher_keys, composed.hydra, folder)
    functions = Functions(Store(folder))
    if "task" in own:
        own["task"] = [functions.name(task) if _is_function(task) else task for task in own["task"]]
    found = grid.read(grid.subgrids(_axes(own, configs), configs), configs, functions.parameters)
    functions.check_arguments(found.cells)

    flags = [
        f"--config-{flag}={folder}" for flag, folder in zip(("dir", "path"), reversed(where.folders), strict=False)
    ]
    if where.name:
        flags.append(f"--config-name={where.name}")
    lines = [_override(key, choices) for key, choices in own.items()]
    choice = [f"{names.LAUNCHER}={name}"] if composed.choices[names.LAUNCHER] != kind or name in configs.sites else []
    words = [first_word, *flags, *lines, *launcher_overrides(launcher), *choice, f"{names.FOLDER}={folder}"]
    command = f"python -m sweepgrad {shlex.join(words)}"
    typed = repr([found.typed, site, keywords])  # An OmegaConf container shows its ${...} here too.
    request = Request(found.cells, found.options, launcher, folder, command, import_path(), typed=typed)
    return replace(request, **found.how_it_was_asked), functions


def _take(given: dict[str, Any], prefix: str) -> dict[str, Any]:
    return {key.removeprefix(prefix): _plain(given.pop(key)) for key in list(given) if key.startswith(prefix)}


def _axes(own: dict[str, list[Any]], configs: Configs) -> axes.Axes:
    return dict(
        axes.of(key.lstrip("+"), _uninterpolated(choices), configs, adds=key.startswith(("+", *ARGUMENTS)))
        for key, choices in own.items()
    )


def _is_function(value: Any) -> bool:
    return callable(value) or isinstance(value, Task)


def _named(keywords: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Each value under the name that its key has on the command line."""
    for typed, value in keywords.items():
        word = values.word(typed)
        if word in GROUPS and (isinstance(value, Mapping) or word not in names.NAMES):
            entries = values.mapping(typed, _plain(value))
            yield from _named({GROUPS[word] + name: entry for name, entry in entries.items()})
        elif word in ARGUMENTS and isinstance(value, Mapping):  # A list in it is one value, as on the command line.
            yield from ((f"{word}.{name}", [entry]) for name, entry in value.items())
        elif word in (*FOLDERS, "config_name"):
            yield word, value
        else:
            key = KEYWORDS.get(word) or names.clean_key(typed.lstrip("+"))
            key = key.replace("hydra.job.env_set", f"{LAUNCHER_KEY}env_set", 1)
            if key.startswith("hydra") and key not in KEYWORDS.values() and not key.startswith(LAUNCHER_KEY):
                raise BadInput(f"{typed}={value}: this key is for the command line only. Remove it.")
            adds = typed.startswith("+") and key.partition(".")[0] not in (*names.NAMES, "hydra")
            yield f"+{key}" if adds else key, value


def _folder(typed: Any, composed: Composed) -> Path:
    if typed is None:
        around = composed.settings | {"hydra": composed.hydra}
        typed = tree.resolved({"dir": composed.hydra["sweep"]["dir"]}, around)["dir"]
    return values.path("dir", typed)


def _launcher(kind: str, site: dict[str, Any], own: dict[str, Any], hydra: dict[str, Any], folder: Path) -> Launcher:
    variables = {"env_set": (hydra.get("job") or {}).get("env_set") or {}}
    keys = tree.plain(OmegaConf.merge(variables, site, values.mapping(names.LAUNCHER, hydra.get("launcher"))))
    # Files for the stock launcher name these two.
    around = {"job": {"name": "sweepgrad"}, "sweep": {"dir": values.uninterpolated(str(folder))}}
    return read_launcher(
        kind, tree.lay_over(tree.resolved({"hydra": around | {"launcher": keys}})["hydra"]["launcher"], own)
    )


def _axis(key: str, value: Any, configs: Configs) -> list[Any]:
    """The key's values: several if it was given a list, a range or the like, and else one."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if key in names.WITH_A_LIST:
        return [_plain(value)]
    is_listed = configs.group(key) or (key in KEYS and not KEYS[key].text)
    if isinstance(value, str) and "," in value and is_listed:  # as on the command line
        value = value.removesuffix(",").split(",")
    several = isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping)
    choices = list(itertools.islice(value, axes.MOST_CELLS + 1)) if several else [value]
    if len(choices) > axes.MOST_CELLS:
        raise axes.too_large(f"over {axes.MOST_CELLS:,} {key}")
    if not choices:
        raise BadInput(f"{key}={value} has no values. Give it at least one.")
    return [choice if _is_function(choice) else _plain(choice) for choice in choices]


def _plain(value: Any) -> Any:
    """Paths, arrays, tuples and OmegaConf's containers, as the types that JSON has."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        if wrong := [name for name in value if not isinstance(name, str)]:
            fix = "Use strings as a dict's keys."
            raise BadInput(f"The key {wrong[0]!r} in {value} would reach the ranks as text. {fix}")
        return {name: _plain(entry) for name, entry in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, str | bytes | range):
        return [_plain(entry) for entry in value]
    return value


def _uninterpolated(value: Any) -> Any:
    """A Python string means what it says, even if it holds ${...}. Only ${oc.env:NAME} is filled in."""
    return values.each_text(value, lambda text: _reading_variables(values.uninterpolated(text)))


def _reading_variables(escaped: str) -> str:
    return re.sub(r"(?<!\\)\\(?=\$\{oc\.env:)", "", escaped)


def _override(key: str, choices: list[Any]) -> str:
    if key in ("pair", "exclude", "baseline", "watch"):
        choices = [names.DECLARED[key].read(key, choices[0])]
    prefix = "++" if key.startswith(ARGUMENTS) else ""
    return _reading_variables(f"{prefix}{key}={','.join(map(values.as_override, choices))}")
