"""Where a script's config files give a value to a name."""

import contextlib
import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from sweepgrad.command.literals import LARGEST_BYTES, OF_A_LIBRARYS_MODEL
from sweepgrad.spec import placeholders
from sweepgrad.spec.rewrites import VALUE

SECTION = re.compile(rb"\[([\w.-]+)\]\s*(#.*)?")
# A literal that has its line to itself, in TOML, INI or Python.
ASSIGNMENT = re.compile(rb"\s*([A-Za-z_][\w.-]*)\s*(?::[^=]+)?=\s*(?P<value>" + VALUE.pattern + rb")\s*,?\s*(#.*)?")
PYTHON_LITERAL = re.compile(rb"""[-\d"'\[].*|True|False|None""")


@dataclass(frozen=True)
class Entry:
    name: str  # with dots between its levels
    file: str
    line: int
    column: int  # in bytes. Both count from 1.

    def literal(self, value: Any) -> str:
        """JSON is YAML too, and for single values TOML."""
        if self.file.endswith(".py"):
            return repr(value)
        if self.file.endswith((".ini", ".cfg")):
            return str(value)
        return placeholders.for_yaml(json.dumps(value, ensure_ascii=False))


def entries(path: Path) -> Iterator[Entry]:
    if not path.is_file() or path.stat().st_size > LARGEST_BYTES or OF_A_LIBRARYS_MODEL.search(path.read_bytes()):
        return
    shown = os.path.relpath(path) if path.is_relative_to(Path.cwd()) else str(path)
    found = _in_yaml(path) if path.suffix.lower() in (".yaml", ".yml", ".json") else _assignments(path)
    with contextlib.suppress(yaml.YAMLError, UnicodeError):
        yield from (Entry(name, shown, line + 1, start + 1) for name, line, start in found)


def _in_yaml(path: Path) -> Iterator[tuple[str, int, int]]:
    text, lines = path.read_bytes().decode("utf-8-sig"), path.read_bytes().splitlines()
    for name, node in _leaves(yaml.compose(text.replace("\t", " "), yaml.SafeLoader), ""):
        if (line := node.start_mark.line) != node.end_mark.line or line >= len(lines):
            continue
        rest = lines[line].decode("utf-8-sig")[node.start_mark.column :].encode()
        found, length = VALUE.match(rest), node.end_mark.column - node.start_mark.column
        if found and len(found[0].decode()) == length:  # Only what a rewrite would replace whole.
            yield name, line, len(lines[line]) - len(rest)


def _leaves(node: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in node.value if isinstance(node, yaml.MappingNode) else ():
        if isinstance(value, yaml.MappingNode):
            yield from _leaves(value, f"{prefix}{key.value}.")
        else:
            yield f"{prefix}{key.value}", value


def _assignments(path: Path) -> Iterator[tuple[str, int, int]]:
    prefix, is_python = "", path.suffix == ".py"
    for number, line in enumerate(path.read_bytes().splitlines()):
        if not is_python and (section := SECTION.fullmatch(line)):
            prefix = f"{section[1].decode()}."
        elif (found := ASSIGNMENT.fullmatch(line)) and (not is_python or PYTHON_LITERAL.fullmatch(found["value"])):
            yield prefix + found[1].decode(), number, found.start("value")
