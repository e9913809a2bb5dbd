"""Find the watched number in what a script prints."""

import re
from collections.abc import Callable, Iterator
from typing import Any, TextIO

NUMBER = r"[-+]?(?:\d+\.?(?P<decimals>\d*)|\.(?P<bare>\d+))(?:e(?P<exponent>[-+]?\d+))?"
COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")


def numbers(name: str, line: str) -> Iterator[tuple[float, float]]:
    """(value, one unit of its last digit) for each `name: 1`, `name=1` or `'name': 1`, in any letter case."""
    wrapper = r"""(?:[\w.]+\(\[?)?['"]?"""  # tensor(1.), np.float64(1.0), '1.0'
    pattern = rf"""(?<![\w/]){re.escape(name)}['"]?\s*[:=]\s*{wrapper}(?P<value>{NUMBER})"""
    for match in re.finditer(pattern, COLOUR.sub("", line), re.IGNORECASE):
        digits = len(match["decimals"] or match["bare"] or "")
        yield float(match["value"]), float(f"1e{int(match['exponent'] or 0) - digits}")


class Tee:
    """Stands in for sys.stdout or sys.stderr, and shows each whole line to `on_line` as well."""

    def __init__(self, stream: TextIO, on_line: Callable[[str], None]) -> None:
        self._stream, self._on_line, self._partial = stream, on_line, ""

    def write(self, text: str) -> int:
        written = self._stream.write(text)
        *lines, rest = re.split(r"[\r\n]", self._partial + text)
        self._partial = rest[-4096:]
        for line in filter(None, lines):
            self._on_line(line)
        return written

    def end_line(self) -> None:
        line, self._partial = self._partial, ""
        self._on_line(line)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
