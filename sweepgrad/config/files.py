"""YAML files as people save them: with a BOM or as UTF-16, with keys in any case, with or without Hydra's header."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from sweepgrad.config.names import FREE_TEXT
from sweepgrad.errors import BadInput
from sweepgrad.spec import values
from sweepgrad.spec.cell import KEYS

_PACKAGE = Path(__file__).parents[1]
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"  # a wheel, or a checkout
KEEP_CASE = ("task_args", "additional_parameters", "env_set", "params", "defaults")
IN_ANOTHER_BASE = re.compile(r"0\d+|\d+(:\d\d?)+(\.\d*)?")  # To YAML, 0123 is 83 and 12:00:00 is 43200.


def config_folder(key: str, typed: Any) -> Path:
    if not os.path.isdir(folder := values.path(key, typed)):
        raise values.refuse(
            key, typed, "there is no such folder. Give the one that holds experiment/ or hydra/launcher/."
        )
    return folder


def experiments(folders: Iterable[Path] = ()) -> dict[str, Path]:
    """Each experiment's file, by name: the ready ones, and those in the user's own config folders."""
    return {path.stem: path for folder in (CONF, *folders) for path in sorted(folder.glob("experiment/*.yaml"))}


def choose_experiment(typed: Any, known: Iterable[str]) -> str | None:
    if values.word(typed) in values.OFF:
        return None
    if "/" in str(typed) or str(typed).endswith(".yml"):
        fix = "give a name. Keep the file as DIR/experiment/NAME.yaml, and add --config-dir DIR."
        raise values.refuse("experiment", typed, fix)
    spellings = {values.word(name): name for name in known}
    return values.choice(*spellings.values(), also=spellings)("experiment", str(typed).removesuffix(".yaml"))


def read_experiment(path: Path) -> dict[str, Any]:
    """`world_size: [1, 2]` or `world_size: 1,2` is an axis, and is moved under hydra.sweeper.params."""
    config = sweeper = read_yaml(path)
    for name in ("hydra", "sweeper", "params"):
        sweeper[name] = sweeper.get(name) or {}
        if not isinstance(sweeper := sweeper[name], dict):
            raise BadInput(f"{path}: write what is under {name}: as key: value lines, with no dashes.")
    for key in [key for key in config if key in KEYS and key != "task_args"]:
        if isinstance(config[key], list):
            sweeper[key] = ",".join(map(values.as_override, config.pop(key)))
        elif "," in str(config[key]) and key not in FREE_TEXT and "${" not in str(config[key]):
            sweeper[key] = config.pop(key)
    return config


def text(path: Path) -> str:
    raw = path.read_bytes()
    return raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig", errors="replace")


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        loaded = OmegaConf.create(_quote_other_bases(text(path)))
    except (yaml.YAMLError, OmegaConfBaseException, AssertionError) as error:
        raise BadInput(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(loaded, DictConfig):
        raise BadInput(f"{path} holds a list. Write it as key: value lines.")
    return _clean_keys(OmegaConf.to_container(loaded), path)


def _quote_other_bases(source: str) -> str:
    for token in reversed(list(yaml.scan(source))):
        if isinstance(token, yaml.ScalarToken) and token.plain and IN_ANOTHER_BASE.fullmatch(token.value):
            source = f"{source[: token.start_mark.index]}'{token.value}'{source[token.end_mark.index :]}"
    return source


def _clean_keys(node: Any, path: Path) -> Any:
    if not isinstance(node, dict):
        return node
    clean: dict[str, Any] = {}
    for key, value in node.items():
        name, dot, rest = str(key).partition(".")
        name, value = values.word(name), {rest: value} if dot else value  # wandb.mode: off, as on the command line
        value = value if name in KEEP_CASE else _clean_keys(value, path)
        if isinstance(value, dict) and isinstance(clean.get(name), dict):
            value = OmegaConf.to_container(OmegaConf.merge(clean.pop(name), value))
        if name in clean:
            raise BadInput(f"{path} sets {name} twice. Remove one.")
        clean[name] = value
    return clean
