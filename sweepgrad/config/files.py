"""YAML files as people save them: with a BOM or as UTF-16, with keys in any case, with or without Hydra's header."""

from pathlib import Path
from typing import Any

import yaml
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra.plugins.config_source import ConfigResult
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from sweepgrad import values
from sweepgrad.errors import BadInput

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
        if config_path.startswith("experiment/"):
            header["package"] = "_global_"
        config = OmegaConf.create(_clean_keys(OmegaConf.to_container(loaded), path))
        return ConfigResult(config=config, path=f"typed://{self.path}", provider=self.provider, header=header)


def _clean_keys(node: Any, path: Path) -> Any:
    if not isinstance(node, dict):
        return node
    clean = {}
    for key, value in node.items():
        if values.word(key) in clean:
            raise BadInput(f"{path} sets {values.word(key)} twice. Remove one.")
        clean[values.word(key)] = value if values.word(key) in KEEP_CASE else _clean_keys(value, path)
    return clean
