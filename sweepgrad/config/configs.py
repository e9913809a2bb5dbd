"""The config files at hand: their groups, and what they compose to. Hydra's global state is left to the caller."""

import contextlib
import functools
import re
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_repository import CachingConfigRepository
from hydra._internal.config_search_path_impl import ConfigSearchPathImpl
from hydra._internal.defaults_list import DefaultsList, create_defaults_list
from hydra.core.object_type import ObjectType
from hydra.core.plugins import Plugins
from hydra.core.utils import setup_globals
from hydra.errors import ConfigCompositionException, HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from sweepgrad.config import files, names, overrides, sites, tree
from sweepgrad.config.source import ROOT, TypedFiles
from sweepgrad.errors import BadInput
from sweepgrad.spec import values
from sweepgrad.spec.cell import Cell
from sweepgrad.spec.request import Options

DEFAULTS = asdict(Cell()) | asdict(Options())
_LOCK = threading.RLock()  # Hydra's parsers and singletons are not made for threads.

Option = str | list[str] | None  # what is chosen from a group


@dataclass(frozen=True)
class Composed:
    """The files' values for one choice of options, with no ${...} filled in."""

    settings: dict[str, Any]  # in the files' order, and then the defaults
    hydra: dict[str, Any]  # only what files set
    choices: dict[str, Option]  # of every group in the defaults list
    lines: list[str]  # the overrides that make this choice in Hydra
    given: frozenset[str]  # those of the settings that the files have


class Configs(ConfigLoaderImpl):
    def __init__(self, folders: Sequence[Path] = (), name: str | None = None, searchpath: Any = None) -> None:
        """`name` is that of the user's primary config, if they have one."""
        self.name, self.primary = name, files.primary(name, folders) if name else None
        if searchpath is None and self.primary:
            searchpath = files.read_global(self.primary).get("hydra", {}).get("searchpath")
        more = files.search_path(searchpath)
        self.folders = [*folders, *(entry for entry in more if isinstance(entry, Path))]
        self.sites = sites.site_files(reversed(self.folders))
        path = ConfigSearchPathImpl()
        for entry in (*folders, *more):
            path.append("command-line", f"typed://{entry}" if isinstance(entry, Path) else entry)
        path.append("main", f"typed://{files.CONF}")
        path.append("hydra", "pkg://hydra.conf")
        path.append("schema", "structured://")
        with _LOCK:
            _set_up()
            super().__init__(path)
        for source in self.get_sources():
            if isinstance(source, TypedFiles):
                source.sites, source.primary, source.primary_name = self.sites, self.primary, name
        self._files = CachingConfigRepository(self.repository)
        self._composed: dict[str, Composed] = {}

    def options(self, group: str) -> list[str]:
        return self._listed(group.partition("@")[0], ObjectType.CONFIG)

    def _listed(self, group: str, kind: ObjectType) -> list[str]:
        """Of the ConfigStore only Hydra's own groups count: the rest are those of the program that called."""
        sources = [one for one in self.get_sources() if one.provider != "schema" or group.partition("/")[0] == "hydra"]
        return sorted({name for source in sources if source.is_group(group) for name in source.list(group, kind)})

    def subgroups(self, parent: str = "") -> list[str]:
        found = self._listed(parent, ObjectType.GROUP)
        return [f"{parent}/{name}".lstrip("/") for name in found if not name.startswith((".", "__"))]

    def group(self, key: str) -> str | None:
        """The group's own spelling, with any @package, if the key names one that has options."""
        typed, at, package = key.partition("@")
        found, parts = "", typed.split("/")
        for count in range(1, len(parts) + 1):
            if (found := _spelled("/".join(parts[:count]), self.subgroups(found)) or "") == "":
                return None
        return found + at + package if self.options(found) else None

    def has_option(self, group: str, typed: Any) -> bool:
        return _spelled(str(typed).removesuffix(".yaml"), self.options(group)) is not None

    def option(self, group: str, typed: Any) -> Option:
        """The option's own spelling. Raises BadInput if the group has no such option."""
        if isinstance(typed, list):
            return [str(self.option(group, item)) for item in typed]
        if group == names.LAUNCHER:
            return sites.choose(group, typed, self.sites)
        name, known = str(typed).removesuffix(".yaml"), self.options(group)
        if group == names.SWEEPER and (typed is None or values.word(typed) in values.OFF):
            return "grid"
        if typed is None:
            return None
        if isinstance(typed, float):  # Hydra has read a name such as 1e-3 as a number.
            name = next((own for own in known if values.number(own) == typed), name)
        if found := _spelled(name, known):
            return found
        if "/" in name and self._files.config_exists(f"{group.partition('@')[0]}/{name}"):
            return name
        if values.word(typed) in values.OFF:
            return None
        raise values.refuse(group, typed, _how_to_choose(group, name, known))

    def compose(self, chosen: Mapping[str, Option]) -> Composed:
        """Hydra's own config is left out, as it takes most of the time."""
        with _LOCK, plain_errors():
            if repr(chosen) not in self._composed:
                self._composed[repr(chosen)] = self._compose(chosen)
            return self._composed[repr(chosen)]

    def _compose(self, chosen: Mapping[str, Option]) -> Composed:
        lines, found = self._defaults_list(chosen)
        layers = []
        for default in found.defaults:
            loaded = self._files.load_config(path := str(default.config_path))
            assert loaded is not None
            if not path.startswith("hydra/") or (path.startswith(names.SWEEPER) and not loaded.is_schema_source):
                layers.append(self._embed_result_config(loaded, default.package).config)
        settings = tree.plain(OmegaConf.merge(*layers))
        hydra, given = settings.pop("hydra"), frozenset(settings)
        settings |= {key: value for key, value in DEFAULTS.items() if key not in settings}
        settings["wandb"] = tree.merged(DEFAULTS["wandb"], settings["wandb"])
        return Composed(settings, hydra, found.overrides.known_choices | dict(chosen), lines, given)

    def _defaults_list(self, chosen: Mapping[str, Option]) -> tuple[list[str], DefaultsList]:
        """A group is overridden if the defaults list has it, and else added, with or without a typed +."""
        keys = {group: group for group in chosen}  # as Hydra must be told

        def line(group: str) -> str:
            return f"~{keys[group]}" if chosen[group] is None else f"{keys[group]}={values.as_override(chosen[group])}"

        while True:
            lines = [line(group) for group in keys]
            parsed = [overrides.as_hydra_reads(line) for line in lines]
            try:
                return lines, create_defaults_list(self._files, ROOT, parsed, prepend_hydra=True, skip_missing=True)
            except ConfigCompositionException as error:
                missed = re.match(
                    r"Could not (?:override|delete) '(.*?)'\.(?:\sDid you mean to override (.*)\?)?", str(error)
                )
                if not missed or keys.get(group := missed[1]) != group:
                    raise
                if chosen[group] is None:
                    placed = self._defaults_list({})[1].overrides.known_choices_per_group.get(group, set()) - {group}
                    keys.pop(group)
                    if len(placed) == 1:
                        keys[group] = placed.pop()
                elif not missed[2] or "@" in group:
                    keys[group] = f"+{group}"
                elif " " not in missed[2]:  # The list has it once, as group@package.
                    keys[group] = missed[2]
                else:
                    raise


def at_hand(folders: Sequence[Path], name: str | None, searchpath: Any = None) -> Configs:
    return Configs(folders, name, searchpath) if folders or name or searchpath else _packaged()


@functools.cache
def _packaged() -> Configs:
    return Configs()


@functools.cache
def _set_up() -> None:
    if not OmegaConf.has_resolver("now"):
        setup_globals()
    Plugins.instance().register(TypedFiles)


def _how_to_choose(group: str, name: str, known: list[str]) -> str:
    """For a name that is none of the group's `known` options."""
    if group == "experiment" and ("/" in name or name.endswith(".yml")):
        return "give a name. Keep the file as DIR/experiment/NAME.yaml, and add --config-dir DIR."
    if group == names.SWEEPER and values.word(name) == "optuna":
        return "its plugin is not installed. Run pip install 'sweepgrad[optuna]'."
    return f"choose from {', '.join(known)}.{values.suggestion(name, known)}"


def _spelled(typed: str, known: Iterable[str]) -> str | None:
    same = [name for name in known if values.word(name) == values.word(typed)]
    return typed if typed in same else next(iter(same), None)


@contextlib.contextmanager
def plain_errors() -> Iterator[None]:
    """Hydra's complaints about config files, as one line each."""
    try:
        yield
    except BadInput:
        raise
    except (HydraException, OmegaConfBaseException, ValueError) as error:
        raise BadInput(" ".join(str(error).split("Config search path")[0].split())) from None
    except RecursionError:
        raise BadInput("The config files include each other without end. Check their defaults lists.") from None
