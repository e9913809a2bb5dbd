"""Readers that turn a value as people type it into its clean form, or say what is wrong with it."""

import difflib
import json
import math
import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sweepgrad.errors import BadInput

Reader = Callable[[str, Any], Any]  # (key, value) -> clean value

OFF = ("off", "no", "false", "none", "null", "0")
ON = ("on", "yes", "true", "1")
DICT_KEY = re.compile(r"(?!(true|false|null|inf|nan)$)[a-z_][\w./-]*|0|[1-9]\d*", re.ASCII | re.IGNORECASE)
LONGEST_PATH = 3500  # Linux takes 4,096 bytes, and a sweep adds names of its own.
LONGEST_NAME = 255  # bytes of one part of a path, on Linux's file systems


def word(value: Any) -> str:
    """YAML reads `off` as False and the command line as text; both become a lower-case word here."""
    return str(value).strip().lower().replace("-", "_")


def refuse(key: str, value: Any, fix: str) -> BadInput:
    shown = json.dumps(value) if value is None or isinstance(value, bool) else value
    if isinstance(value, list) and "." not in key:
        fix += " To sweep over values, write -m and a,b,c with no brackets."
    return BadInput(f"{key}={shown} is not valid: {fix}")


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def size(count: int) -> str:
    unit, scale = ("GiB", 2**30) if count >= 2**30 else ("MiB", 2**20) if count >= 2**20 else ("KiB", 1024)
    return f"{count / scale:.{1 if count < 10 * scale else 0}f} {unit}"


def suggestion(typed: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(typed, list(known), n=1)
    return f" Did you mean {close[0]}?" if close else ""


@dataclass(frozen=True)
class Choice:
    """A reader for one of a few names."""

    names: tuple[str, ...]
    faults: Mapping[str, str]
    spellings: Mapping[str, str]
    hint: str

    def __call__(self, key: str, value: Any) -> str:
        if word(value) not in self.spellings:
            hint = suggestion(word(value), self.names) or self.hint
            raise refuse(key, value, f"choose from {', '.join(self.names)}.{hint}")
        return self.spellings[word(value)]


def choice(
    *names: str,
    faults: Mapping[str, str] | None = None,
    off: str | None = None,
    also: Mapping[str, str] | None = None,
    hint: str = "",
) -> Choice:
    """`faults` are more names, which are wrong on purpose, each with what it does. `also` holds other spellings, and
    `off` is the name that "off", "no" and the like stand for.
    """
    names = (*names, *(faults or {}))
    spellings = {name: name for name in names} | dict(also or {}) | (dict.fromkeys(OFF, off) if off else {})
    return Choice(names, faults or {}, spellings, hint)


def number(value: Any) -> float:
    try:
        return math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        return math.nan


def integer(least: int, most: int = 2**31 - 1) -> Reader:
    def read(key: str, value: Any) -> int:
        found = number(value)
        if not (found.is_integer() and found >= least):
            raise refuse(key, value, f"use a whole number of at least {least}.")
        if found > most:
            raise refuse(key, value, f"use a whole number of at most {most}.")
        return int(found)

    return read


def positive(hint: str = "", *, or_zero: bool = False) -> Reader:
    def read(key: str, value: Any) -> float:
        found = number(value)
        if not (math.isfinite(found) and (found > 0 or (or_zero and found == 0))):
            raise refuse(key, value, f"use a number {'of at least' if or_zero else 'above'} 0. {hint}".strip())
        return found

    return read


def memory(key: str, value: Any) -> int:
    """Bytes. As for Slurm, G is GiB. A small number with no unit is more likely a slip than bytes."""
    found = re.fullmatch(r"(.*?) *(?:([kmgt])(i?b?)|b)?", str(value).strip().lower(), re.DOTALL)
    assert found
    count = number(found[1]) * (1000 if found[3] == "b" else 1024) ** " kmgt".index(found[2] or " ")
    if not (1 if found[2] else 2**20) <= count < math.inf:
        raise refuse(key, value, "give a size above 0 with its unit, as in 12GiB, 1.5GB or 800MiB.")
    return round(count)


def flag(key: str, value: Any) -> bool:
    if word(value) not in ON + OFF:
        raise refuse(key, value, "use true or false.")
    return word(value) in ON


def text(key: str, value: Any) -> str:
    if value is None or isinstance(value, bool | list | dict) or not str(value).strip() or "\0" in str(value):
        raise refuse(key, value, "give it one piece of text.")
    return str(value).strip()


def mapping(key: str, value: Any) -> dict[str, Any]:
    if not isinstance(value or {}, dict):
        raise refuse(key, value, f"set its entries one by one, as in +{key}.NAME=VALUE.")
    return {str(name): entry for name, entry in (value or {}).items()}


def leaves(nested: Mapping[Any, Any], prefix: str = "", dotted: bool = False) -> dict[str, Any]:
    """Each value under its dotted name. Unless `dotted`, a dict with names that cannot be typed so is one value."""
    found: dict[str, Any] = {}
    for name, value in nested.items():
        if isinstance(value, Mapping) and value and (dotted or all(re.fullmatch(r"[\w-]+", str(n)) for n in value)):
            found |= leaves(value, f"{prefix}{name}.", dotted)
        else:
            found[f"{prefix}{name}"] = value
    return found


def optional(read: Reader, *unset: str) -> Reader:
    return lambda key, value: None if word(value) in ("none", "null", "", *unset) else read(key, value)


def path(key: str, value: Any) -> Path:
    """An absolute path, with `~` expanded as a shell would."""
    typed = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(typed, str) or not typed or "\0" in typed:
        raise refuse(key, repr(value), "give it a path.")
    expanded = Path(os.path.expanduser(typed))
    if typed.startswith("~") and not expanded.is_absolute() and not os.path.exists(expanded):
        user = expanded.parts[0][1:]
        raise refuse(key, value, f"there is no user {user}. For a folder in your own home, write ~/{user}.")
    if len(os.fsencode(expanded)) > LONGEST_PATH or any(
        len(os.fsencode(name)) > LONGEST_NAME for name in expanded.parts
    ):
        raise refuse(key, value, "the path is too long for a file system. Choose a shorter one.")
    return expanded.absolute()


def show(value: Any) -> str:
    """A setting as a user would type it."""
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"), ensure_ascii=False)


def printable(text: str) -> str:
    """Without the characters that a terminal would take for commands."""
    return "".join(character if character.isprintable() or character in "\n\t" else "?" for character in text)


def quoted(text: str) -> str:
    """Text in Hydra's grammar. Backslashes count double only before a quote."""
    return '"' + re.sub(r'(\\*)("|\Z)', lambda m: m[1] * 2 + "\\" * len(m[2]) + m[2], text) + '"'


def uninterpolated(text: str) -> str:
    """Text in which OmegaConf will leave `${...}` as it is."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)


def each_text(value: Any, change: Callable[[str], str]) -> Any:
    """A copy of nested lists and dicts, with each text in them changed."""
    if isinstance(value, dict):
        return {name: each_text(item, change) for name, item in value.items()}
    if isinstance(value, list):
        return [each_text(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def as_override(value: Any, interpolating: bool = False) -> str:
    """A clean value, written so that Hydra reads it back the same. With `interpolating`, it fills in ${...}."""
    if isinstance(value, list):
        return f"[{','.join(as_override(item, interpolating) for item in value)}]"
    if isinstance(value, dict) and all(DICT_KEY.fullmatch(str(key)) for key in value):
        return "{" + ",".join(f"{key}:{as_override(item, interpolating)}" for key, item in value.items()) + "}"
    if isinstance(value, dict):  # Hydra takes no quotes around a key, so OmegaConf reads this one as YAML.
        as_yaml = json.dumps(
            value if interpolating else each_text(value, uninterpolated), ensure_ascii=False, default=str
        )
        return quoted(f"${{oc.create:{quoted(uninterpolated(as_yaml))}}}")
    if not isinstance(value, str):
        return json.dumps(value, default=str)
    plain = re.fullmatch(r"[A-Za-z_/][\w./:-]*", value, re.ASCII)
    is_keyword = value.lower() in ("true", "false", "null", "inf", "nan")
    return value if plain and not is_keyword else quoted(value if interpolating else uninterpolated(value))
