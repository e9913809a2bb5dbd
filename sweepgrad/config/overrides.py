"""Overrides as people type them, turned into the form that Hydra's grammar wants."""

import functools
import os
import re
from collections.abc import Iterable

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException

from sweepgrad.config import names
from sweepgrad.errors import BadInput
from sweepgrad.spec import values

# One value of a list, up to its comma. A comma inside quotes or brackets belongs to the value.
ITEM = re.compile(r"""(\s*(["'])(?:\\.|(?!\2).)*\2\s*|(?:\(.*?\)|\[.*?\]|\{.*?\}|[^,])*),""", re.DOTALL)


def parse(lines: Iterable[str]) -> list[Override]:
    return [_parse(line.strip()) for line in lines]


def as_hydra_reads(line: str) -> Override:
    """For a line that sweepgrad wrote."""
    return _parser().parse_overrides([line])[0]


@functools.cache
def _parser() -> OverridesParser:
    return OverridesParser.create()


def _hydra_reads(line: str) -> Override | None:
    try:
        return as_hydra_reads(line)
    except (HydraException, RecursionError):
        return None


def _parse(line: str) -> Override:
    typed, equals, value = line.partition("=")
    if not equals and not typed.lstrip("+~")[:1].isalpha():
        raise BadInput(
            f"{line} is not KEY=VALUE. Leave no space in a list or around the =, and quote text that has one."
        )
    key = names.clean_key(typed.lstrip("+~"))
    if line.startswith("~") and (override := _hydra_reads(f"~{key}")):
        return override
    if not equals:
        raise BadInput(f"{line} has no value. Write {key}=VALUE, with no space around the =.")
    if key.startswith((names.SBATCH_OPTION, names.PARAMS[:-1], *names.VARIABLES)):
        prefix = "++"
    else:
        prefix = "" if key in names.NAMES else typed[: len(typed) - len(typed.lstrip("+"))]
    if _is_one_text(key, value) and not value.startswith(("'", '"')):
        value = values.quoted(value)
    if override := _hydra_reads(f"{prefix}{key}={value}") or _hydra_reads(f"{prefix}{key}={_requoted(key, value)}"):
        return override
    if not _hydra_reads(f"{prefix}{key}=1"):
        raise BadInput(f"{line}: {key} cannot be a key's name. Use the letters a to z, digits and _.")
    raise BadInput(
        f"{line} cannot be read. Write a list as a,b,c or range(1,5), and put text in quotes: '{key}=\"a b\"'."
    )


def _is_one_text(key: str, value: str) -> bool:
    """Its commas part no values, and what looks like a number is text too."""
    if key.startswith((names.PARAMS, *names.VARIABLES)):
        return True
    if key.startswith(names.SBATCH_OPTION):
        return value.lower() not in ("true", "false", "null")
    if key == "hydra.launcher.srun_args":
        return not value.startswith("[")
    is_structure = key in names.WITH_A_LIST and value.startswith(("[", "{")) and _hydra_reads(f"key={value}")
    return key in names.ONE_TEXT and not is_structure


def _requoted(key: str, value: str) -> str:
    """Hydra wants quotes around text such as `~/data (1).csv`. People leave them out, or their shell eats them."""
    is_one_text = key in names.FREE_TEXT and (key != "task" or os.path.exists(value))
    if is_one_text and not value.startswith(("'", '"')) and "${" not in value.replace("${oc.", ""):
        return values.quoted(value)
    items = [match[1].strip() for match in ITEM.finditer(value.removesuffix(",") + ",")]
    return ",".join(values.quoted(item) if _is_bare_text(item) else item for item in items)


def _is_bare_text(item: str) -> bool:
    """Not a list, a dict or a call such as range(): a mistake in one of those is refused, and not passed on as text."""
    call = re.match(r"(\w+)\(", item)
    is_structure = item.startswith(("[", "{", "'", '"')) or (call and call[1] in _parser().functions.definitions)
    return not is_structure and not _hydra_reads(f"key={item}")
