"""A site's own launcher: DIR/hydra/launcher/NAME.yaml under --config-dir, written for sweepgrad's or the stock one."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from sweepgrad.config import files, names, tree
from sweepgrad.errors import BadInput
from sweepgrad.spec import values
from sweepgrad.spec.launchers import LAUNCHERS

ALIASES = {f"submitit_{name}": name for name in LAUNCHERS} | {"basic": "local"}
TARGET = re.compile(r"hydra_plugins\.(?:hydra_submitit|sweepgrad)_launcher\.\w+\.(Slurm|Local)Launcher")


def site_files(folders: Iterable[Path]) -> dict[str, Path]:
    return {path.stem: path for folder in folders for path in sorted(folder.glob(f"{names.LAUNCHER}/*.yaml"))}


def choose(key: str, typed: Any, sites: Iterable[str]) -> str:
    known = list(dict.fromkeys([*LAUNCHERS, *sites]))
    spellings = ALIASES | {values.word(name): name for name in known}
    hint = " A site's own goes in DIR/hydra/launcher/NAME.yaml, with --config-dir DIR."
    return values.choice(*known, also=spellings, hint=hint)(key, str(typed).removesuffix(".yaml"))


def read(name: str, sites: dict[str, Path]) -> tuple[str, dict[str, Any]]:
    """`local` or `slurm`, and the keys that this file and those in its defaults list set."""
    if name not in sites:
        return name, {}
    path, others = sites[name], {other: path for other, path in sites.items() if other != name}
    own = files.read_keys(path)
    own |= (own.pop("hydra", None) or {}).get("launcher") or {}  # as under `# @package _global_`
    kind, layers, defaults = name if name in LAUNCHERS else "slurm", [], own.pop("defaults", None) or []
    if (target := own.pop("_target_", None)) is not None:
        if not (found := TARGET.fullmatch(str(target))):
            raise BadInput(f"{path}: _target_: {target} is another launcher. Only submitit's keys can be used here.")
        kind = found[1].lower()
    for entry in defaults if isinstance(defaults, list) else [defaults]:
        if entry == "_self_":
            layers.append(own)
            continue
        parent = next(iter(entry.values()), None) if isinstance(entry, dict) else entry
        parent = str(parent).partition("@")[0].rpartition("/")[2]
        kind, keys = read(choose(f"{path}: defaults", parent, others), others)
        layers.append(keys)
    return kind, tree.plain(OmegaConf.merge(*layers, *([] if own in layers else [own])))


def chosen_by(experiment: dict[str, Any]) -> str | None:
    """Takes `override /hydra/launcher: NAME` out of an experiment's defaults list."""
    chosen, rest = None, []
    for entry in experiment.pop("defaults", None) or []:
        groups = [values.word(key) for key in entry] if isinstance(entry, dict) else []
        if len(groups) == 1 and re.fullmatch(rf"(override +)?/?{names.LAUNCHER}", groups[0]):
            chosen = str(*entry.values())
        else:
            rest.append(entry)
    if any(entry != "_self_" for entry in rest):
        experiment["defaults"] = rest
    return chosen
