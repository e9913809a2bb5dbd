"""report.html: the data, the page's scripts and Plotly in one file that may load nothing else."""

import base64
import contextlib
import hashlib
import importlib.util
import json
from html import escape
from pathlib import Path
from string import Template

from sweepgrad.folder.files import Json, read_lines
from sweepgrad.folder.store import Store
from sweepgrad.report.page import curves
from sweepgrad.report.page import data as page_data
from sweepgrad.spec.version import VERSION

HERE = Path(__file__).parent
# They share one scope, and each uses only those before it.
SCRIPTS = (
    "elements",
    "figures",
    "cells",
    "choice",
    "findings",
    "detail",
    "map",
    "plot",
    "curves",
    "scatter",
    "table",
    "page",
)
CURVES = '<script type="application/json" id="curves-data">'


def render(store: Store, document: Json) -> str:
    data = page_data.describe(store, document)
    own, plotly = "\n".join(_asset(f"{name}.js") for name in SCRIPTS), _plotly()
    return Template(_asset("page.html")).substitute(
        title=escape(document["name"]),
        version=VERSION,
        allowed=" ".join(map(_fingerprint, (own, plotly))),
        style=_asset("page.css"),
        data=_embed(data),
        curves=_curves(store, [cell["id"] for cell in data["cells"]]),
        script=own,
        plotly=plotly,
    )


def _asset(name: str) -> str:
    return (HERE / name).read_text(encoding="utf-8")


def _plotly() -> str:
    """Read, not imported: every sweep ends with a report. Without it the page has all but its plots, and says so."""
    spec = importlib.util.find_spec("plotly")
    for folder in (spec and spec.submodule_search_locations) or []:
        with contextlib.suppress(OSError):
            return (Path(folder) / "package_data" / "plotly.min.js").read_text(encoding="utf-8")
    return ""


def _fingerprint(script: str) -> str:
    """The page's policy lets only scripts with these hashes run."""
    return f"'sha256-{base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()}'"


def _embed(data: object) -> str:
    """With no `<`, no text can end its script element or open a comment in it."""
    return json.dumps(data, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")


def _curves(store: Store, cells: list[str]) -> str:
    """One line for each cell. Parsing histories is most of a report's cost, so the last report's lines are reused."""
    points, earlier, lines = curves.allowance(len(cells)), _earlier_curves(store), []
    for cell in cells:
        history = store.cell(cell).history_file
        try:
            status = history.stat()
        except OSError:
            continue
        basis = f"{VERSION} {points} {status.st_size} {status.st_mtime_ns}"
        head = f'{_embed(cell)}:{{"basis":{_embed(basis)}'
        lines.append(earlier.get(head) or f"{head},{_embed(curves.read(history, points))[1:]}")
    return "\n".join([CURVES + "{", ",\n".join(lines), "}</script>"])


def _earlier_curves(store: Store) -> dict[str, str]:
    """The last report's lines, by what they begin with: the cell, and the state of its history."""
    found: dict[str, str] = {}
    inside = False
    with contextlib.suppress(OSError, UnicodeDecodeError):
        for line in read_lines(store.report_file):
            if inside and "<" in line:
                break
            if inside and line.rstrip(",\n").endswith("}}"):
                found[line.partition(",")[0]] = line.rstrip(",\n")
            inside = inside or line.startswith(CURVES)
    return found
