"""YAML files as people save them: with a BOM or as UTF-16, with keys in any case, with or without Hydra's header."""

import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from sweepgrad.config import tree
from sweepgrad.config.names import DECLARED, NAMES
from sweepgrad.errors import BadInput
from sweepgrad.spec import values

_PACKAGE = Path(__file__).parents[1]
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"  # a wheel, or a checkout
KEEP_CASE = ("additional_parameters", "env_set", "params", "defaults", "callbacks", "search_space", "job_logging")
IN_ANOTHER_BASE = re.compile(r"0\d+|\d+(:\d\d?)+(\.\d*)?")  # To YAML, 0123 is 83 and 12:00:00 is 43200.


class Where(NamedTuple):
    """The user's config folders, and the name of their primary config."""

    folders: Sequence[Path] = ()
    name: str | None = None


def where(folders: Mapping[str, Any], name: Any) -> Where:
    """`folders` holds what was given for each flag. As in a Hydra app, the name is `config` unless one is given."""
    found = [config_folder(key, typed) for key, typed in folders.items() if typed is not None]
    if name is not None and not found and os.path.isfile(path := values.path("config_name", name)):
        found, name = [path.parent], path.name
    found = [folder for folder in found if folder.resolve() != CONF.resolve()]
    name = "config" if name is None else values.text("config_name", name).removesuffix(".yaml")
    is_ours = name == "config" and not any((folder / "config.yaml").is_file() for folder in found)
    return Where(found, None if is_ours else name)


def config_folder(key: str, typed: Any) -> Path:
    if not os.path.isdir(folder := values.path(key, typed)):
        raise values.refuse(key, typed, "there is no such folder. Give the one that holds your config files or groups.")
    return folder


def primary(name: str, folders: Sequence[Path]) -> Path:
    if found := next((path for folder in folders if os.path.isfile(path := folder / f"{name}.yaml")), None):
        return found
    if not folders:
        raise BadInput(f"There is no config {name}. Name the folder that holds {name}.yaml, with --config-dir DIR.")
    known = [path.stem for folder in folders for path in sorted(folder.glob("*.yaml"))]
    hint = values.suggestion(name, known) or (" Hydra reads only .yaml." if name.endswith(".yml") else "")
    raise BadInput(f"There is no {name}.yaml in {' or '.join(map(str, folders))}.{hint}")


def search_path(entries: Any) -> list[Path | str]:
    """hydra.searchpath: folders, and packages as pkg://NAME."""
    if not isinstance(entries, list | None):
        raise values.refuse("hydra.searchpath", entries, "give it a list, as in [file://DIR].")
    filled = tree.resolved({"searchpath": entries or []})["searchpath"]
    return [
        entry if entry.startswith("pkg://") else config_folder("hydra.searchpath", entry.removeprefix("file://"))
        for entry in map(str, filled)
    ]


def experiments(folders: Iterable[Path] = ()) -> dict[str, Path]:
    """Each experiment's file, by name: the ready ones, and those in the user's own config folders."""
    return {path.stem: path for folder in (CONF, *folders) for path in sorted(folder.glob("experiment/*.yaml"))}


def text(path: Path) -> str:
    raw = path.read_bytes()
    return raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig", errors="replace")


def read_yaml(path: Path) -> Any:
    """With its keys as they were typed."""
    try:
        return OmegaConf.to_container(OmegaConf.create(_quote_other_bases(text(path))))
    except (yaml.YAMLError, OmegaConfBaseException, AssertionError) as error:
        raise BadInput(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None


def read_keys(path: Path) -> dict[str, Any]:
    """A file that holds only sweepgrad's and Hydra's keys, such as a launcher's."""
    return _clean_keys(_read_mapping(path), path, lambda name: True)


def read_global(path: Path) -> dict[str, Any]:
    """A file whose keys stand at the top of the config. Only sweepgrad's and Hydra's get their clean spelling."""
    config = node = _clean_keys(_read_mapping(path), path, lambda name: name in (*NAMES, "hydra", "defaults"))
    for name in ("hydra", "sweeper", "params"):
        if node.get(name, {}) is None:
            del node[name]
        if not isinstance(node := node.get(name, {}), dict):
            raise BadInput(f"{path}: write what is under {name}: as key: value lines, with no dashes.")
    if not isinstance(config.get("defaults"), list | None):
        raise BadInput(f"{path}: write what is under defaults: as a list, with a dash before each line.")
    return config


def _read_mapping(path: Path) -> dict[Any, Any]:
    if not isinstance(loaded := read_yaml(path), dict):
        raise BadInput(f"{path} holds a list. Write it as key: value lines.")
    return loaded


def _quote_other_bases(source: str) -> str:
    for token in reversed(list(yaml.scan(source))):
        if isinstance(token, yaml.ScalarToken) and token.plain and IN_ANOTHER_BASE.fullmatch(token.value):
            assert token.start_mark and token.end_mark  # The scanner marks every token.
            source = f"{source[: token.start_mark.index]}'{token.value}'{source[token.end_mark.index :]}"
    return source


def _clean_keys(node: dict[Any, Any], path: Path, is_ours: Callable[[str], bool]) -> dict[str, Any]:
    clean: dict[str, Any] = {}
    for key, value in node.items():
        name, *rest = str(key).split(".")  # wandb.mode: off, as on the command line
        name = values.word(name) if is_ours(values.word(name)) else name
        if name == "wandb" and not rest and not isinstance(value, dict):  # wandb: off
            value = {} if value is None else {"mode": value}
        if is_ours(name) and name not in KEEP_CASE and name not in DECLARED:
            value = {".".join(rest): value} if rest else value
            value = _clean_keys(value, path, lambda name: True) if isinstance(value, dict) else value
        elif rest:
            value = tree.lay_over({}, {".".join(rest): value}) if name != "params" else {".".join(rest): value}
        if name in clean and not (isinstance(value, dict) and isinstance(clean[name], dict)):
            raise BadInput(f"{path} sets {name} twice. Remove one.")
        clean[name] = tree.merged(clean.get(name), value)
    return clean
