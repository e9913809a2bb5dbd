"""What the page's scripts are told about a sweep: results.json, less what they do not show."""

from collections import defaultdict
from pathlib import Path

from sweepgrad.folder.files import Json
from sweepgrad.report import findings
from sweepgrad.report.formats import source
from sweepgrad.report.page.curves import rounded
from sweepgrad.results import FIELDS, CellResult, Results
from sweepgrad.spec.cell import LAYOUT_KEYS
from sweepgrad.spec.values import show

COLUMNS = {name: declared.column for name, declared in FIELDS.items() if declared.column}
FIGURES = (*COLUMNS, "first_step", "loss")  # The last two are in a cell's details.


def describe(results: Results) -> Json:
    cells = findings.unique(results.references + results.cells)
    asked = {cell.id for cell in results.cells}
    keys = results.varying or list(LAYOUT_KEYS)
    metrics, found = findings.metric_names(results), findings.findings(results)
    numbers: dict[str, list[int]] = defaultdict(list)
    for number, finding in enumerate(found, 1):
        for cell in finding.cells:
            numbers[cell.id].append(number)
    texts: dict[str, int] = {}

    def text(words: str | None) -> int | None:
        """Thousands of cells share a few fixes, notes and tracebacks, so each is sent once."""
        return texts.setdefault(words, len(texts)) if words else None

    def values(cell: CellResult) -> list[str]:
        return [show((cell.keys or cell.config)[key]) for key in keys]

    def inside(log: str) -> str:
        """A path from the sweep's folder stays right when the folder is moved or mailed."""
        return str(Path(log).relative_to(results.dir)) if Path(log).is_relative_to(results.dir) else log

    # Each key's values in grid order. A value that only a reference takes comes last.
    levels = [list(dict.fromkeys(column)) for column in zip(*map(values, results.cells + cells), strict=True)]
    places = [{value: place for place, value in enumerate(level)} for level in levels]

    def brief(cell: CellResult) -> Json:
        error = cell.error
        fields = {
            "id": cell.id,
            "label": None if cell.id in asked else cell.label,
            "at": [place[value] for place, value in zip(places, values(cell), strict=True)],
            "reference": cell.reference,
            "verdict": cell.verdict,
            "findings": numbers.get(cell.id),
            "causes": [
                [cause.id, cause.kind, text(cause.evidence), text(cause.fix), text(source(cause.lines))]
                for cause in cell.causes
            ],
            "checks": [
                [check.name, check.answer, rounded(check.error), rounded(check.limit), text(check.detail)]
                for check in cell.checks
            ],
            "reason": text(cell.reason),
            "unjudged": [text(remark.text) for remark in findings.blind_spots(cell)],
            "notes": [text(words) for words in cell.notes],
            "hardware": text(findings.ran_on(cell)),
            "caveat": text(cell.timing_caveat),
            "metrics": [rounded(cell.metrics.get(name)) for name in metrics],
            "not_finite": [place for place, name in enumerate(metrics) if cell.metrics.get(name, 0) is None],
            "changes": [rounded(cell.metric_changes.get(name)) for name in metrics],
            "error": error and [error.rank, text(error.exception), text(error.traceback), inside(error.log)],
            "command": cell.command,
            **{name: rounded(getattr(cell, name)) for name in FIGURES},
        }
        return {name: value for name, value in fields.items() if value not in (None, [])}

    described = [brief(cell) for cell in cells]
    return {
        "name": results.name,
        "command": results.command,
        "tally": findings.tally(results),
        "setting": findings.setting(results),
        "keys": [{"name": key, "values": level} for key, level in zip(keys, levels, strict=True)],
        "metrics": metrics,
        "columns": [
            {"name": name} | (vars(COLUMNS[name]) if name in COLUMNS else {})
            for name in FIELDS
            if name in COLUMNS or name == "metrics"
        ],
        "findings": [
            vars(f) | {"cells": len(f.cells), "lines": source(f.lines), "log": f.log and inside(f.log)} for f in found
        ],
        "remarks": findings.remarks(results),
        "fastest": findings.fastest(results),
        "cells": described,
        "texts": list(texts),
    }
