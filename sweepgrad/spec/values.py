"""Readers that turn a value as people type it into its clean form, or say what is wrong with it."""

import difflib
import json
import math
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from sweepgrad.errors import BadInput

Reader = Callable[[str, Any], Any]  # (key, value) -> clean value

OFF = ("off", "no", "false", "none", "null", "0")
ON = ("on", "yes", "true", "1")


def word(value: Any) -> str:
    """YAML reads `off` as False and the command line as text; both become a lower-case word here."""
    return str(value).strip().lower().replace("-", "_")


def refuse(key: str, value: Any, fix: str) -> BadInput:
    shown = {None: "null", True: "true", False: "false"}[value] if value is None or isinstance(value, bool) else value
    sweeping = " To sweep over values, write -m and a,b,c with no brackets." * (
        isinstance(value, list) and "." not in key
    )
    return BadInput(f"{key}={shown} is not valid: {fix}{sweeping}")


def suggestion(typed: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(typed, list(known), n=1)
    return f" Did you mean {close[0]}?" if close else ""


def choice(*names: str, off: str | None = None, also: Mapping[str, str] | None = None, hint: str = "") -> Reader:
    """One of `names`. `off` is the name that "off", "no" and the like stand for."""
    spellings = {name: name for name in names} | dict(also or {}) | dict.fromkeys(OFF if off else (), off)

    def read(key: str, value: Any) -> Any:
        if word(value) not in spellings:
            raise refuse(key, value, f"choose from {', '.join(names)}.{suggestion(word(value), names) or hint}")
        return spellings[word(value)]

    return read


def _number(value: Any) -> float:
    try:
        return math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        return math.nan


def integer(least: int, most: int = 2**31 - 1) -> Reader:
    def read(key: str, value: Any) -> int:
        number = _number(value)
        if not (number.is_integer() and number >= least):
            raise refuse(key, value, f"use a whole number of at least {least}.")
        if number > most:
            raise refuse(key, value, f"use a whole number of at most {most}.")
        return int(number)

    return read


def positive(hint: str = "", *, or_zero: bool = False) -> Reader:
    def read(key: str, value: Any) -> float:
        number = _number(value)
        if not (math.isfinite(number) and (number > 0 or (or_zero and number == 0))):
            raise refuse(key, value, f"use a number {'of at least' if or_zero else 'above'} 0. {hint}".strip())
        return number

    return read


def flag(key: str, value: Any) -> bool:
    if word(value) not in ON + OFF:
        raise refuse(key, value, "use true or false.")
    return word(value) in ON


def text(key: str, value: Any) -> str:
    if value is None or isinstance(value, bool | list | dict) or not str(value).strip():
        raise refuse(key, value, "give it one piece of text.")
    return str(value).strip()


def mapping(key: str, value: Any) -> dict[str, Any]:
    if not isinstance(value or {}, dict):
        raise refuse(key, value, f"set its entries one by one, as in +{key}.NAME=VALUE.")
    return {str(name): entry for name, entry in (value or {}).items()}


def optional(read: Reader, *unset: str) -> Reader:
    return lambda key, value: None if word(value) in ("none", "null", "", *unset) else read(key, value)


def read_all(readers: Mapping[str, Reader], given: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Clean every value in `given`; a key without a reader is refused."""
    for key, value in given.items():
        if key not in readers:
            hint = suggestion(str(key), readers) or f" The keys are: {', '.join(readers)}."
            raise BadInput(f"{prefix}{key}={value}: there is no key {prefix}{key}.{hint}")
    return {key: readers[key](prefix + key, value) for key, value in given.items()}


def show(value: Any) -> str:
    """A setting as a user would type it."""
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"), ensure_ascii=False)


def quoted(text: str) -> str:
    """Text in Hydra's grammar. Backslashes count double only before a quote."""
    return '"' + re.sub(r'(\\*)("|\Z)', lambda m: m[1] * 2 + "\\" * len(m[2]) + m[2], text) + '"'


def as_override(value: Any) -> str:
    """A clean value, written so that Hydra reads it back the same."""
    if isinstance(value, list):
        return f"[{','.join(map(as_override, value))}]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{as_override(item)}" for key, item in value.items()) + "}"
    if not isinstance(value, str):
        return json.dumps(value)
    plain = re.fullmatch(r"[A-Za-z_/][\w./:-]*", value, re.ASCII)
    is_keyword = value.lower() in ("true", "false", "null", "inf", "nan")
    return value if plain and not is_keyword else quoted(re.sub(r"(\\*)\$\{", r"\1\1\\${", value))
