"""YAML files as people save them: with a BOM or as UTF-16, with keys in any case, with or without Hydra's header."""

from pathlib import Path
from typing import Any

import yaml
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra.plugins.config_source import ConfigResult
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from sweepgrad.config.overrides import FREE_TEXT
from sweepgrad.errors import BadInput
from sweepgrad.spec import values
from sweepgrad.spec.cell import READERS

KEEP_CASE = ("task_args", "additional_parameters", "params", "defaults")


class TypedFiles(FileConfigSource):
    @staticmethod
    def scheme() -> str:
        return "typed"

    def load_config(self, config_path: str) -> ConfigResult:
        path = Path(self.path, self._normalize_file_name(config_path))
        raw = path.read_bytes()
        text = raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig", errors="replace")
        try:
            loaded = OmegaConf.create(text)
        except (yaml.YAMLError, OmegaConfBaseException, AssertionError) as error:
            raise BadInput(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
        if not isinstance(loaded, DictConfig):
            raise BadInput(f"{path} holds a list. Write it as key: value lines.")
        header = self._get_header_dict(text)
        clean = _clean_keys(OmegaConf.to_container(loaded), path)
        if config_path.startswith("experiment/"):
            header["package"] = "_global_"
            _gather_axes(clean, path)
        config = OmegaConf.create(clean)
        return ConfigResult(config=config, path=f"typed://{self.path}", provider=self.provider, header=header)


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


def _gather_axes(config: dict[str, Any], path: Path) -> None:
    """`world_size: [1, 2]` or `world_size: 1,2` is a grid, as if it stood under hydra.sweeper.params."""
    sweeper = config
    for name in ("hydra", "sweeper", "params"):
        sweeper[name] = sweeper.get(name) or {}
        if not isinstance(sweeper := sweeper[name], dict):
            raise BadInput(f"{path}: write what is under {name}: as key: value lines, with no dashes.")
    for key in [key for key in config if key in READERS and key != "task_args"]:
        if isinstance(config[key], list):
            sweeper[key] = ",".join(map(values.as_override, config.pop(key)))
        elif "," in str(config[key]) and key not in FREE_TEXT and "${" not in str(config[key]):
            sweeper[key] = config.pop(key)
