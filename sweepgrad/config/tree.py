"""Settings as plain nested dicts: set a dotted key, and fill in ${...}. OmegaConf is too slow to hold every cell."""

import re
from collections.abc import Mapping
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import GrammarParseError, MissingMandatoryValue, OmegaConfBaseException

from sweepgrad.errors import BadInput
from sweepgrad.spec import values

ABSENT: Any = type("Absent", (), {"__repr__": lambda self: "~"})()  # as a value, it removes its key
LINK = re.compile(r"\$\{([\w.]+)\}")


def plain(config: Any, resolve: bool = False) -> dict[str, Any]:
    container = OmegaConf.to_container(config, resolve=resolve)
    assert isinstance(container, dict)
    return {str(key): value for key, value in container.items()}


def merged(under: Any, over: Any) -> Any:
    if not (isinstance(under, dict) and isinstance(over, dict)):
        return over
    return under | {name: merged(under.get(name), value) for name, value in over.items()}


def find(settings: Mapping[str, Any], key: str) -> Any:
    """ABSENT if there is no such key."""
    node: Any = settings
    for name in _followed(settings, key):
        if isinstance(node, list):
            node = {str(place): item for place, item in enumerate(node)}
        node = node.get(name, ABSENT) if isinstance(node, Mapping) else ABSENT
    return node


def lay_over(base: Mapping[str, Any], point: Mapping[str, Any]) -> dict[str, Any]:
    """With values by their dotted keys. As in Hydra, a dict is merged, and a number picks from a list."""
    settings = dict(base)
    for key, value in point.items():
        settings = _with(settings, _followed(settings, key), 0, value)
    return settings


def _followed(settings: Mapping[str, Any], key: str) -> list[str]:
    """With `task_args.model: ${model}`, task_args.model.depth is model.depth."""
    path = key.split(".")
    node: Any = settings
    for count, name in enumerate(path[:-1], 1):
        node = node.get(name) if isinstance(node, Mapping) else None
        if isinstance(node, str) and (link := LINK.fullmatch(node)):
            return [*link[1].split("."), *path[count:]]
    return path


def _with(node: Any, path: list[str], depth: int, value: Any) -> Any:
    """A copy, which shares all that is not on the path."""
    if depth == len(path):
        return merged(node, value)
    name, parent = path[depth], ".".join(path[:depth])
    if isinstance(node, list) and name.isdecimal() and int(name) < len(node):
        return list(_with({str(place): item for place, item in enumerate(node)}, path, depth, value).values())
    if not isinstance(node, dict | None):
        raise values.refuse(parent, node, f"{'.'.join(path)} is set too. Write each as {parent}.NAME=VALUE.")
    changed = (node or {}) | {name: _with((node or {}).get(name), path, depth + 1, value)}
    return {name: item for name, item in changed.items() if item is not ABSENT}


def refers_to(text: str, name: str) -> bool:
    """Whether some ${...} in the text reads this top-level name."""
    return bool(re.search(rf"\$\{{(?:[^{{}}]*[:,])?[\s.'\"]*{re.escape(name)}[\s.\[}},'\"]", text))


def resolved(
    settings: dict[str, Any], around: Mapping[str, Any] | None = None, seen: dict[str, Any] | None = None
) -> dict[str, Any]:
    """With each ${...} filled in. They may also read from `around`, where ${hydra:KEY} is hydra.KEY.

    `seen` keeps the answers for further calls, as most cells of a grid differ in nothing that a ${...} reads.
    """
    pending = {name: value for name, value in settings.items() if "${" in repr(value) or "'???'" in repr(value)}
    if not pending:
        return settings
    text, seen = repr(pending), {} if seen is None else seen
    needed = dict(around or {}) | {name: value for name, value in settings.items() if name in text}
    if (question := repr(needed)) not in seen:
        seen[question] = _filled_in(needed, list(pending))
    return settings | seen[question]


def _filled_in(settings: dict[str, Any], names: list[str]) -> dict[str, Any]:
    # Hydra's own resolver reads global state, which may be that of the program that called.
    settings = values.each_text(settings, lambda text: re.sub(r"(?<!\\)\$\{hydra:", "${hydra.", text))
    try:
        config = OmegaConf.create(settings)
        return {
            name: OmegaConf.to_container(value, resolve=True, throw_on_missing=True)
            if OmegaConf.is_config(value)
            else value
            for name, value in ((name, config[name]) for name in names)
        }
    except MissingMandatoryValue as error:
        raise BadInput(f"{error.full_key} is ???, so it must be set. Add {error.full_key}=VALUE.") from None
    except GrammarParseError as error:
        fix = "Close each ${ with }, or write \\${ for the text itself."
        raise BadInput(f"{error.full_key} cannot be filled in. {fix}") from None
    except OmegaConfBaseException as error:
        raise BadInput(f"{error.full_key} cannot be filled in: {str(error).splitlines()[0]}.") from None
