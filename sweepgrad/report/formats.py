"""Numbers, paths and the user's own text, as they are written for people."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from sweepgrad.results import Line
from sweepgrad.spec.values import size


def short(path: Path | str) -> str:
    return str(Path(path).relative_to(Path.cwd())) if Path(path).is_relative_to(Path.cwd()) else str(path)


def number(value: float | None, digits: int = 4) -> str:
    if value is None:
        return ""
    rounded = f"{value:.{digits}g}"
    return f"{value:,.0f}" if 1000 <= abs(float(rounded)) < 1e9 else rounded


def error(value: float) -> str:
    if 0.1 <= value < 100:
        return f"{value:.2f}"
    return f"{value:.0e}".replace("e-0", "e-") if value else "0"


def source(lines: Sequence[Line]) -> str:
    """Each line's place, and its text."""
    return "\n".join(f"{line.site}  {line.text}" for line in lines)


def metric(metrics: Mapping[str, float | None], name: str) -> str:
    """Empty if the cell has no such metric. One that is there as None was not finite."""
    if (value := metrics.get(name)) is None:
        return "nan" if name in metrics else ""
    return f"{value:#.4g}" if abs(value) < 1000 else number(value)


def spread(mean: float | None, std: float | None) -> str:
    """A mean over seeds, with its standard deviation if there is one."""
    return metric({"mean": mean}, "mean") + ("" if std is None else f" ± {number(std, 2)}")


def change(value: float | None) -> str:
    if not value:
        return "" if value is None else "0"
    if abs(value) < 1e-4:
        return f"{value:+.0e}"
    return f"{value:+,.0f}" if abs(value) >= 100 else f"{value:+.3g}"


# For each `format` of a Column in results.py. page/figures.js has the same four.
FORMATS: dict[str, Callable[[Any], str]] = {
    "number": number,
    "rate": lambda value: number(value, 3),
    "error": error,
    "bytes": size,
}
