"""Has Hydra read its config files through sweepgrad, so that the command line and Python take the same files."""

from pathlib import Path
from typing import Any

from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra.plugins.config_source import ConfigResult
from omegaconf import OmegaConf

from sweepgrad.config import files, names, sites


class TypedFiles(FileConfigSource):
    sites: dict[str, Path]  # Composer sets it, as Hydra makes the instances.

    @staticmethod
    def scheme() -> str:
        return "typed"

    def load_config(self, config_path: str) -> ConfigResult:
        path = Path(self.path, self._normalize_file_name(config_path))
        header = self._get_header_dict(files.text(path))
        if config_path.startswith("experiment/"):
            config, header["package"] = self._experiment(path), "_global_"
        elif path in self.sites.values():
            kind, keys = sites.read(path.stem, self.sites)
            config, header["package"] = files.read_yaml(files.CONF / names.LAUNCHER / f"{kind}.yaml") | keys, None
        else:
            config = files.read_yaml(path)
        return ConfigResult(
            config=OmegaConf.create(config), path=f"typed://{self.path}", provider=self.provider, header=header
        )

    def _experiment(self, path: Path) -> dict[str, Any]:
        config = files.read_experiment(path)
        if typed := sites.chosen_by(config):
            launcher = sites.choose(f"{path}: {names.LAUNCHER}", typed, self.sites)
            config["defaults"] = [*config.get("defaults", []), {f"override /{names.LAUNCHER}": launcher}]
        return config
