"""results.csv: a row for each cell, which a spreadsheet or pandas opens."""

import csv
import io
import re
from collections.abc import Mapping, Sequence
from typing import Any

from sweepgrad.spec.values import show

FORMULA = re.compile(r"[\t\r\n]|\s*[-+=@\uff0d\uff0b\uff1d\uff20]")  # also in their full-width forms
CONTROL = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]")  # A terminal that shows the file would obey these.


def render(rows: Sequence[Mapping[str, Any]]) -> str:
    """Text is in quotes and numbers are not."""
    names, file = list(dict.fromkeys(name for row in rows for name in row)), io.StringIO()
    lines: list[list[Any]] = [names, *([row.get(name) for name in names] for row in rows)]
    csv.writer(file, quoting=csv.QUOTE_NONNUMERIC).writerows(map(_field, line) for line in lines)
    text = file.getvalue()
    return text if text.isascii() else "\ufeff" + text  # Excel takes it for UTF-8 only with this mark.


def _field(value: Any) -> Any:
    if value is None or isinstance(value, int | float):
        return value
    text = CONTROL.sub("?", show(value))
    return f"'{text}" if FORMULA.match(text) else text
