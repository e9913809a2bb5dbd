"""The key `rewrite`: values in the user's files that a run reads as others. The files stay as they are."""

import os
import re
import shlex
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from sweepgrad.spec import values

FORM = re.compile(r"(.+):([1-9]\d*):([1-9]\d*)=(.+)")
NUMBER = re.compile(rb"(?<![\w.])\d[\d_]*( *\*{1,2} *\d[\d_]*)*(?![\w.])")  # or a product, such as 5 * 8
# Any other value of a setting: text in quotes, a list on one line, or a word.
VALUE = re.compile(rb""""(\\.|[^"\\])*"|'[^']*'|\[[^][]*\]|[^\s,#)}\]]+""")


@dataclass(frozen=True)
class Rewrite:
    file: str
    line: int
    column: int  # in bytes. Both count from 1.
    text: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line}:{self.column}={self.text}"


def parse(text: str) -> list[Rewrite]:
    try:
        found = [FORM.fullmatch(word) for word in shlex.split(text)]
    except ValueError:
        found = [None]
    if not all(found):
        raise values.refuse("rewrite", text, "write FILE:LINE:COLUMN=NUMBER, as in conf.yaml:3:13={micro_batch}.")
    return [Rewrite(os.path.expanduser(m[1]), int(m[2]), int(m[3]), m[4]) for m in found if m]


def edited(rewrites: Iterable[Rewrite]) -> dict[Path, bytes]:
    """The new contents of each file that they name. Raises BadInput unless each points at a value."""
    files: dict[Path, list[bytes]] = {}
    for rewrite in sorted(rewrites, key=lambda rewrite: -rewrite.column):
        path = Path(os.path.realpath(rewrite.file))
        if not os.path.isfile(path):
            raise values.refuse("rewrite", rewrite, f"there is no file {path}. Check the path.")
        lines = files.setdefault(path, path.read_bytes().splitlines(keepends=True))
        line = b"".join(lines[rewrite.line - 1 : rewrite.line])
        is_a_setting = line[: rewrite.column - 1].rstrip().endswith((b":", b"="))
        number = NUMBER.match(line, rewrite.column - 1) or (is_a_setting and VALUE.match(line, rewrite.column - 1))
        if not number:
            raise values.refuse("rewrite", rewrite, "no value begins there. If the file has changed, mend it.")
        lines[rewrite.line - 1] = line[: number.start()] + rewrite.text.encode() + line[number.end() :]
    return {path: b"".join(lines) for path, lines in files.items()}


def changes_something(rewrite: Rewrite) -> bool:
    return any(path.read_bytes() != contents for path, contents in edited([rewrite]).items())
