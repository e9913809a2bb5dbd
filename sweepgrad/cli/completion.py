"""Tab completion. The shell's side is Hydra's own; the words come from sweepgrad's keys and the user's configs."""

import contextlib
import glob
import itertools
import os
import re
import shlex
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from hydra._internal.hydra import Hydra

from sweepgrad.config import names, tree
from sweepgrad.config.compose import Composer
from sweepgrad.config.configs import Configs, at_hand
from sweepgrad.config.files import where
from sweepgrad.errors import BadInput
from sweepgrad.spec import values
from sweepgrad.spec.cell import BUILT_IN

SAFE = re.compile(r"[\w+~@=,./:-]+")  # Bash expands each word that it is offered.


def run(arguments: Sequence[str], commands: Iterable[str], flags: Mapping[str, Sequence[str]]) -> int:
    """`flags` has the choices of each flag."""
    asked = re.fullmatch("(install|uninstall|query)=(bash|zsh|fish)", " ".join(arguments).lower())
    if not asked:
        raise BadInput(
            '-sc takes install= or uninstall=, with bash, zsh or fish: eval "$(sweepgrad -sc install=bash)".'
        )
    if asked[1] == "query":
        line = os.environ.get("COMP_LINE", "")
        point = os.environ.get("COMP_POINT", "")
        found = words(line[: int(point)] if point.isdecimal() else line, commands, flags)
        print(("\n" if asked[2] == "fish" else " ").join(found))
        return 0
    (plugin,) = Hydra.get_shell_to_plugin_map(at_hand([], None))[asked[2]]
    sys.argv[0] = "sweepgrad"  # The plugin completes the command of this name.
    getattr(plugin, asked[1])()
    return 0


def words(line: str, commands: Iterable[str], flags: Mapping[str, Sequence[str]]) -> list[str]:
    """What the last word of the line may become."""
    try:
        typed = shlex.split(re.sub(r"^\s*(\S*python\S*\s+-m\s+)?\S+", "", line))
    except ValueError:  # inside quotes
        return []
    word = "" if line[-1:].isspace() or not typed else typed.pop()
    found = [] if typed else list(commands)
    if not typed or typed[0] in ("doctor", "tune") or typed[0] not in commands:
        with contextlib.suppress(BadInput):  # A line that is being typed need not be valid.
            found += _candidates(typed, word, flags)
    return sorted({one for one in found if one.startswith(word) and SAFE.fullmatch(one)})


def _candidates(typed: list[str], word: str, flags: Mapping[str, Sequence[str]]) -> list[str]:
    if word.startswith("-"):
        return list(flags)
    given = [part for one in typed for part in (one.split("=", 1) if one.startswith("-") else [one])]
    after = dict(itertools.pairwise(given))
    folders = {
        flag: after.get(flag) or after.get(short) for flag, short in (("--config-path", "-cp"), ("--config-dir", "-cd"))
    }
    last = given[-1] if given else ""
    if last in ("-cd", "--config-dir", "-cp", "--config-path"):
        return []  # The shell then offers its own paths.
    if last in ("-cn", "--config-name"):
        return [path.stem for folder in where(folders, None).folders for path in folder.glob("*.yaml")]
    if flags.get(last):
        return list(flags[last])
    place = where(folders, after.get("--config-name") or after.get("-cn"))
    try:
        composer = Composer([one for one in given if "=" in one], True, place)
    except BadInput:
        composer = Composer([], True, place)
    return _overrides(word, composer)


def _overrides(word: str, composer: Composer) -> list[str]:
    """The keys that the word may become, or the values if it has its `=`."""
    start = word[: len(word) - len(word.lstrip("+~"))]
    key, equals, value = word.removeprefix(start).partition("=")
    config = tree.plain(composer.config)
    if equals:
        earlier = value[: value.rfind(",") + 1]
        found = _values(key, value.removeprefix(earlier), composer.configs, config)
        return [f"{start}{key}={earlier}{one}" for one in found if one not in earlier.split(",")]
    return [start + one for one in _keys(key, composer.configs, config)]


def _values(key: str, typed: str, configs: Configs, config: dict[str, Any]) -> Iterator[str]:
    declared, now = names.DECLARED.get(key), tree.find(config, key)
    if key == names.LAUNCHER:
        yield from ("local", "slurm", *configs.sites)
    elif group := configs.group(key):
        yield from configs.options(group)
    elif declared and declared.choices:
        yield from declared.choices
    elif isinstance(now, bool):
        yield from ("true", "false")
    elif key in ("task", "script", names.FOLDER) or typed.startswith((".", "/")):
        if key == "task":
            yield from BUILT_IN
        paths = glob.glob(f"{glob.escape(typed)}*")
        yield from (f"{path}/" for path in paths if os.path.isdir(path) and not path.endswith("__pycache__"))
        yield from (path for path in paths if os.path.isfile(path) and (path.endswith(".py") or not declared))
    elif isinstance(now, int | float):  # Text may be a secret.
        yield values.show(now)


def _keys(typed: str, configs: Configs, config: dict[str, Any]) -> Iterator[str]:
    parent = typed[: typed.rfind(".") + 1]
    node = tree.find(config, parent[:-1]) if parent else config
    if isinstance(node, dict):
        for name, value in node.items():
            yield f"{parent}{name}{'.' if isinstance(value, dict) else '='}"
    for group in configs.subgroups(typed.rpartition("/")[0]):
        if configs.options(group):
            yield f"{group}="
        if configs.subgroups(group):
            yield f"{group}/"
