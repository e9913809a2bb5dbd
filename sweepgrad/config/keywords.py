"""The keywords of `sweepgrad.run`, as a Request. Nothing here touches Hydra's global state: the caller may use it."""

import itertools
import os
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from sweepgrad.config import axes, files, grid, names, sites
from sweepgrad.config.functions import Functions, import_path
from sweepgrad.config.overrides import parse
from sweepgrad.errors import BadInput
from sweepgrad.folder.store import Store
from sweepgrad.spec import values
from sweepgrad.spec.cell import KEYS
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
GROUPS = {"wandb": "wandb.", "launcher_args": LAUNCHER_KEY}  # A dict of these sets the keys with that prefix.


def read(keywords: Mapping[str, Any]) -> tuple[Request, Functions]:
    """Writes nothing. The Functions must be put on disk before the request is run."""
    given = dict(_named(keywords))
    config_dir = given.pop("config_dir", None)
    folders = [] if config_dir is None else [files.config_folder("config_dir", config_dir)]
    experiment, its_launcher, chosen_by = _experiment(given.pop("experiment", None), folders)
    site_files = sites.site_files(folders)
    name = sites.choose("launcher", given.pop(names.LAUNCHER, None) or its_launcher or "local", site_files)
    kind, site = sites.read(name, site_files)
    if given.get("task") is not None and isinstance(given.get("script"), str):
        raise BadInput(
            f"task and script={given['script']} were both given, but a cell runs only one. Remove the other."
        )
    typed = repr([experiment, site, keywords])  # An OmegaConf container shows its ${...} here too.
    hydra = experiment.pop("hydra", {})
    folder = _folder(given, hydra)
    launcher = _launcher(kind, site, given, hydra, folder)
    functions = Functions(Store(folder))

    own = {key: _axis(key, value, functions) for key, value in given.items()}
    swept = axes.expand(axes.of_params(hydra.get("sweeper", {}).get("params")))
    every = {key: [override.value() for override in parse(choices)] for key, choices in swept.items()}
    every |= {key: [_uninterpolated(choice) for choice in choices] for key, choices in own.items()}
    axes.check_size(every)
    points = (dict(zip(every, point, strict=True)) for point in itertools.product(*every.values()))
    cells, options = grid.read(experiment, points)
    functions.check_arguments(cells)

    lines = [_override(key, choices) for key, choices in own.items()]
    choice = [f"{names.LAUNCHER}={name}"] if (its_launcher or name) != kind or name in site_files else []
    words = ["-m", *chosen_by, *lines, *launcher_overrides(launcher), *choice, f"{names.FOLDER}={folder}"]
    command = f"python -m sweepgrad {shlex.join(words)}"
    return Request(cells, options, launcher, folder, command, import_path(), typed=typed), functions


def _named(keywords: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Each value under the name that its key has on the command line."""
    for typed, value in keywords.items():
        word = values.word(typed)
        if word in GROUPS and (isinstance(value, Mapping) or word not in names.NAMES):
            entries = values.mapping(typed, _plain(value))
            yield from _named({GROUPS[word] + name: entry for name, entry in entries.items()})
        elif word == "task_args" and isinstance(value, Mapping):  # A list in it is one value, as on the command line.
            yield from ((f"{names.TASK_ARGUMENT}{name}", [entry]) for name, entry in value.items())
        elif word == "config_dir":
            yield word, value
        else:
            try:
                key = KEYWORDS.get(word) or names.clean_key(typed.lstrip("+"), f"{typed}={value}")
                key = key.replace("hydra.job.env_set", f"{LAUNCHER_KEY}env_set", 1)
            except BadInput as error:
                raise BadInput(f"{error} A task's own arguments go in task_args.") from None
            if key.startswith("hydra") and key not in KEYWORDS.values() and not key.startswith(LAUNCHER_KEY):
                raise BadInput(f"{typed}={value}: this key is for the command line only. Remove it.")
            yield key, value


def _experiment(typed: Any, folders: list[Path]) -> tuple[dict[str, Any], str | None, list[str]]:
    """What the experiment's file sets, the launcher that it names, and the words that choose it on a command line."""
    known, words = files.experiments(folders), [f"--config-dir={folder}" for folder in folders]
    if (name := files.choose_experiment(typed, known)) is None:
        return {}, None, words
    config = files.read_experiment(known[name])
    launcher = sites.chosen_by(config)
    if "defaults" in config:
        raise BadInput(
            f"experiment={name} has a defaults list, which only the command line composes. Run it from there, or give "
            "what the list chooses as keywords."
        )
    return config, launcher, [*words, f"experiment={name}"]


def _folder(given: dict[str, Any], hydra: dict[str, Any]) -> Path:
    if (typed := given.pop(names.FOLDER, None)) is None:
        typed = grid.resolved({"dir": (hydra.get("sweep") or {}).get("dir")})["dir"]
    return values.path("dir", f"sweeps/{datetime.now():%Y-%m-%d_%H-%M-%S_%f}" if typed is None else typed)


def _launcher(kind: str, site: dict[str, Any], given: dict[str, Any], hydra: dict[str, Any], folder: Path) -> Launcher:
    typed = [key for key in given if key.startswith(LAUNCHER_KEY)]
    own = {key.removeprefix(LAUNCHER_KEY): _plain(given.pop(key)) for key in typed}
    variables = {"env_set": (hydra.get("job") or {}).get("env_set") or {}}
    keys = grid.plain(OmegaConf.merge(variables, site, values.mapping(names.LAUNCHER, hydra.get("launcher"))))
    # Files for the stock launcher name these two.
    around = {"job": {"name": "sweepgrad"}, "sweep": {"dir": values.uninterpolated(str(folder))}}
    return read_launcher(
        kind, grid.lay_over(grid.resolved({"hydra": around | {"launcher": keys}})["hydra"]["launcher"], own)
    )


def _axis(key: str, value: Any, functions: Functions) -> list[Any]:
    """The key's values: several if it was given a list, a range or the like, and else one."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, str) and "," in value and key in KEYS and not KEYS[key].text:  # as on the command line
        value = value.removesuffix(",").split(",")
    several = isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping)
    choices = list(itertools.islice(value, axes.MOST_CELLS + 1)) if several else [value]
    if len(choices) > axes.MOST_CELLS:
        raise axes.too_large(f"over {axes.MOST_CELLS:,} {key}")
    if not choices:
        raise BadInput(f"{key}={value} has no values. Give it at least one.")
    if key == "task":
        choices = [functions.name(c) if callable(c) or isinstance(c, Task) else c for c in choices]
    return [_plain(choice) for choice in choices]


def _plain(value: Any) -> Any:
    """Paths, arrays, tuples and OmegaConf's containers, as the types that JSON has."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        for name in (name for name in value if not isinstance(name, str)):
            raise BadInput(f"The key {name!r} in {value} would reach the ranks as text. Use strings as a dict's keys.")
        return {name: _plain(entry) for name, entry in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, str | bytes | range):
        return [_plain(entry) for entry in value]
    return value


def _uninterpolated(value: Any) -> Any:
    """A Python string means what it says, even if it holds ${...}. Only ${oc.env:NAME} is filled in."""
    if isinstance(value, dict):
        return {name: _uninterpolated(entry) for name, entry in value.items()}
    if isinstance(value, list):
        return [_uninterpolated(entry) for entry in value]
    return _reading_variables(values.uninterpolated(value)) if isinstance(value, str) else value


def _reading_variables(escaped: str) -> str:
    return re.sub(r"(?<!\\)\\(?=\$\{oc\.env:)", "", escaped)


def _override(key: str, choices: list[Any]) -> str:
    prefix = "++" if key.startswith("task_args") else ""
    return _reading_variables(f"{prefix}{key}={','.join(map(values.as_override, choices))}")
