"""Find the tokens and passwords in a file that a run has read, since an error or a log may quote them."""

import contextlib
import csv
import itertools
import json
import re
import tomllib
from pathlib import Path
from typing import Any

import yaml

from sweepgrad.secrets import credentials
from sweepgrad.secrets.credentials import Found

MOST_BYTES = 2**18  # A larger file is data.
# As in .env, .ini and .properties.
ASSIGNMENT = re.compile(r"""^[ \t]*(?:export )?([\w.-]+)[ \t]*[=:][ \t]*(["']?)(.+?)\2(?:\s+#.*)?\s*$""", re.MULTILINE)
OF_NETRC = re.compile(r"\bpassword\s+(\S+)")


def in_file(path: Path) -> Found:
    try:
        text = path.read_text("utf-8-sig") if path.stat().st_size <= MOST_BYTES else ""
    except (OSError, UnicodeError):
        return
    for name, value in _candidates(path, text):
        is_a_small_number = str(value).isdigit() and len(str(value)) < credentials.SHORTEST_UNCOMMON
        if not is_a_small_number:  # A vocabulary gives the word "password" a number.
            yield name, value


def _candidates(path: Path, text: str) -> Found:
    if len(text.split()) == 1 and "=" not in text:  # as in a file called token
        yield from credentials.in_setting(path.stem, text.strip())
    if (settings := _parsed(path.suffix.lower(), text)) is not None:
        yield from credentials.in_setting("", settings)
        return
    hinted = "\n".join(line for line in text.splitlines() if credentials.HINT.search(line) or "://" in line)
    yield from credentials.in_text(hinted)
    yield from credentials.in_addresses("", hinted)
    if path.suffix != ".py":  # In code, what follows the = is mostly more code.
        for name, _, value in ASSIGNMENT.findall(hinted):
            yield from credentials.in_setting(name, value)
    if path.name == ".netrc":
        yield from (("password", value) for value in OF_NETRC.findall(text))


def _parsed(suffix: str, text: str) -> Any:
    """None if it is of no such kind, or is not well formed."""
    with contextlib.suppress(ValueError, RecursionError, yaml.YAMLError, csv.Error):
        if suffix in (".yaml", ".yml"):  # This loader takes any tag, and leaves every value as text.
            return list(yaml.load_all(text, yaml.BaseLoader))
        if suffix == ".json":
            return json.loads(text)
        if suffix == ".toml":
            return tomllib.loads(text)
        if suffix == ".csv":  # as AWS hands out a key. Further rows would be data.
            return list(itertools.islice(csv.DictReader(text.splitlines(), restkey=""), 1))
    return None
