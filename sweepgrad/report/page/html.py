"""report.html: the data, the page's scripts and Plotly in one file that may load nothing else."""

import base64
import contextlib
import hashlib
import importlib.util
import json
from html import escape
from pathlib import Path
from string import Template

from sweepgrad.folder.store import Store
from sweepgrad.report.page import curves, data
from sweepgrad.results import SweepResult
from sweepgrad.spec.version import VERSION

HERE = Path(__file__).parent
# They share one scope, and each uses only those before it.
SCRIPTS = (
    "elements",
    "figures",
    "cells",
    "view",
    "filter",
    "bar",
    "findings",
    "commands",
    "detail",
    "map",
    "plot",
    "curves",
    "scatter",
    "rows",
    "table",
    "seeds",
    "page",
)
LONGEST_TITLE = 200  # A report is known by the end of its title, which must stay within the file's first 4 KiB.


def render(results: SweepResult) -> str:
    store, described = Store(results.dir), data.describe(results)
    points, thinned = curves.allowance(len(described["cells"])), {}
    for cell in described["cells"]:
        others = {role: cell[role] for role in ("reference", "baseline") if cell.get(role) not in (None, cell["id"])}
        against = {role: store.cell(other) for role, other in others.items()}
        thinned[cell["id"]] = curves.of(store.cell(cell["id"]), points, against)
    own, plotly = "\n".join(_asset(f"{name}.js") for name in SCRIPTS), _plotly()
    return Template(_asset("page.html")).substitute(
        title=escape(data.title(results)[:LONGEST_TITLE]),
        version=VERSION,
        allowed=" ".join(map(_fingerprint, (own, plotly))),
        style=_asset("page.css"),
        data=_embed(described),
        curves=_embed({cell: found for cell, found in thinned.items() if found}),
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


def _embed(value: object) -> str:
    """With no `<`, no text can end its script element or open a comment in it."""
    return json.dumps(value, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")
