"""report.html: the data, the page's scripts and Plotly in one file that may load nothing else."""

import base64
import contextlib
import hashlib
import importlib.util
import json
from html import escape
from pathlib import Path
from string import Template

from sweepgrad.folder.files import Json
from sweepgrad.folder.store import Store
from sweepgrad.report.page import curves, data
from sweepgrad.results import SweepResult, unique
from sweepgrad.spec.version import VERSION

HERE = Path(__file__).parent
# They share one scope, and each uses only those before it.
SCRIPTS = (
    "elements",
    "figures",
    "cells",
    "place",
    "view",
    "theme",
    "filter",
    "bar",
    "findings",
    "commands",
    "checks",
    "detail",
    "map",
    "plot",
    "points",
    "lines",
    "traces",
    "curves",
    "scatter",
    "layouts",
    "rows",
    "table",
    "seeds",
    "page",
)
LONGEST_TITLE = 200  # A report is known by the end of its title, which must stay within the file's first 4 KiB.


def render(results: SweepResult) -> str:
    described = data.describe(results)
    own, plotly = "\n".join(_asset(f"{name}.js") for name in SCRIPTS), _plotly()
    return Template(_asset("page.html")).substitute(
        title=escape(data.title(results)[:LONGEST_TITLE]),
        version=VERSION,
        allowed=" ".join(map(_fingerprint, (own, plotly))),
        style=_asset("page.css"),
        data=_embed(described),
        curves=_embed(_curves(results)),
        script=own,
        plotly=plotly,
    )


def _curves(results: SweepResult) -> Json:
    """By cell."""
    store, cells = Store(results.dir), unique(results.references + results.cells)
    source, found = curves.Curves(curves.allowance(len(cells))), {}
    for cell in sorted(cells, key=lambda cell: (cell.baseline or "", cell.reference or "")):
        others = {"reference": cell.reference, "baseline": cell.baseline}
        against = {role: store.cell(other) for role, other in others.items() if other and other != cell.id}
        if own := source.of(store.cell(cell.id), against):
            found[cell.id] = own
    return found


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


def _embed(value: object) -> str:
    """With no `<`, no text can end its script element or open a comment in it."""
    return json.dumps(value, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")
