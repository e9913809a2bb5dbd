"""Has Hydra read its config files through sweepgrad, so that the command line and Python take the same files."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra.plugins.config_source import ConfigResult
from omegaconf import OmegaConf

from sweepgrad.config import files, names, sites
from sweepgrad.errors import BadInput
from sweepgrad.spec.launchers import LAUNCHERS

ROOT = "_sweepgrad"  # conf/config.yaml, under a name that leaves `config` to the user


class TypedFiles(FileConfigSource):
    # Configs sets these, as Hydra makes the instances.
    sites: dict[str, Path]
    primary: Path | None
    primary_name: str | None

    @staticmethod
    def scheme() -> str:
        return "typed"

    def is_config(self, config_path: str) -> bool:
        return self.provider == "main" if config_path == ROOT else super().is_config(config_path)

    def load_config(self, config_path: str) -> ConfigResult:
        path = (
            files.CONF / "config.yaml"
            if config_path == ROOT
            else Path(self.path, self._normalize_file_name(config_path))
        )
        try:
            header = self._get_header_dict(files.text(path))
        except ValueError as error:
            raise BadInput(f"{path}: {error}. Write its first line as `# @package NAME`.") from None
        group = config_path.rpartition("/")[0]
        if config_path == ROOT:
            config = self._root(path)
        elif group == names.LAUNCHER:
            kind, keys = sites.read(path.stem, self.sites)
            ours = files.read_keys(files.CONF / names.LAUNCHER / f"{kind}.yaml")
            config, header["package"] = asdict(LAUNCHERS[kind]()) | ours | keys, None
        elif header["package"] == "_global_" or (
            not header["package"] and group.partition("/")[0] in ("", "experiment")
        ):
            config = self._global(path)
            header["package"] = "_global_" if group else header["package"]
        else:
            config = files.read_yaml(path)
        return ConfigResult(
            config=OmegaConf.create(config), path=f"typed://{self.path}", provider=self.provider, header=header
        )

    def _root(self, path: Path) -> dict[str, Any]:
        config = files.read_global(path)
        if self.primary:
            *first, experiment = config["defaults"]
            own = files.read_global(self.primary).get("defaults") or []
            has_one = any(
                str(key).split()[-1].lstrip("/") == "experiment" for e in own if isinstance(e, dict) for key in e
            )
            config["defaults"] = [*first, f"{self.primary_name}@_global_", *([] if has_one else [experiment])]
        return config

    def _global(self, path: Path) -> dict[str, Any]:
        config = files.read_global(path)
        if path == self.primary:
            config.get("hydra", {}).pop("searchpath", None)  # Configs has followed it.
        if typed := sites.chosen_by(config):
            launcher = sites.choose(f"{path}: {names.LAUNCHER}", typed, self.sites)
            config["defaults"] = [*config.get("defaults", []), {f"override /{names.LAUNCHER}": launcher}]
        return config
