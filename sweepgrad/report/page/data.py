"""What the page's scripts are told about a sweep: results.json, less what they do not show."""

from collections import defaultdict
from pathlib import Path

from sweepgrad.folder.files import Json
from sweepgrad.folder.store import Store
from sweepgrad.report import findings
from sweepgrad.report.page.curves import rounded
from sweepgrad.spec.values import show

FIGURES = (
    "grad_error",
    "tolerance",
    "precision_error",
    "first_step",
    "effective_batch",
    "loss",
    "samples_per_second",
    "peak_memory_bytes",
    "syncs_per_step",
)
LONE_KEYS = ("world_size", "accum_steps", "amp")  # shown when no key varies


def describe(store: Store, document: Json) -> Json:
    cells = findings.unique(document["references"] + document["cells"])
    asked = {cell["id"] for cell in document["cells"]}
    keys = document["varying"] or list(LONE_KEYS)
    metrics, found = findings.metric_names(document), findings.findings(document)
    numbers: dict[str, list[int]] = defaultdict(list)
    for number, finding in enumerate(found, 1):
        for cell in finding.cells:
            numbers[cell["id"]].append(number)
    texts: dict[str, int] = {}

    def text(words: str | None) -> int | None:
        """Thousands of cells share a few fixes, notes and tracebacks, so each is sent once."""
        return texts.setdefault(words, len(texts)) if words else None

    def values(cell: Json) -> list[str]:
        return [show((cell["keys"] or cell["config"])[key]) for key in keys]

    # In grid order; a value that only a reference takes comes last.
    levels = [list(dict.fromkeys(column)) for column in zip(*map(values, document["cells"] + cells), strict=True)]
    places = [{value: place for place, value in enumerate(level)} for level in levels]

    def brief(cell: Json) -> Json:
        error = cell["error"]
        fields = {
            "id": cell["id"],
            "label": None if cell["id"] in asked else cell["label"],
            "at": [place[value] for place, value in zip(places, values(cell), strict=True)],
            "reference": cell["reference"],
            "verdict": cell["verdict"],
            "findings": numbers.get(cell["id"]),
            "causes": [
                [cause["id"], cause["kind"], text(cause["evidence"]), text(cause["fix"])] for cause in cell["causes"]
            ],
            "reason": text(cell["reason"]),
            "unjudged": [text(words) for words in cell["unjudged"] if words not in (cell["reason"] or "")],
            "notes": [text(words) for words in cell["notes"]],
            "caveat": text(cell["timing_caveat"]),
            "metrics": [rounded(cell["metrics"].get(name)) for name in metrics],
            "not_finite": [place for place, name in enumerate(metrics) if cell["metrics"].get(name, 0) is None],
            "changes": [rounded(cell["metric_changes"].get(name)) for name in metrics],
            "error": error
            and [error["rank"], text(error["exception"]), text(error["traceback"]), _inside(store, error["log"])],
            "command": cell["command"],
            **{name: rounded(cell[name]) for name in FIGURES},
        }
        return {name: value for name, value in fields.items() if value not in (None, [])}

    described = [brief(cell) for cell in cells]
    return {
        "name": document["name"],
        "command": document["command"],
        "tally": findings.tally(document),
        "setting": findings.setting(document),
        "keys": [{"name": key, "values": level} for key, level in zip(keys, levels, strict=True)],
        "metrics": metrics,
        "findings": [_finding(store, finding) for finding in found],
        "remarks": findings.remarks(document),
        "fastest": findings.fastest(document),
        "cells": described,
        "texts": list(texts),
    }


def _finding(store: Store, finding: findings.Finding) -> Json:
    return vars(finding) | {"cells": len(finding.cells), "log": finding.log and _inside(store, finding.log)}


def _inside(store: Store, log: str) -> str:
    """A path from the sweep's folder stays right when the folder is moved or mailed."""
    return str(Path(log).relative_to(store.path)) if Path(log).is_relative_to(store.path) else log
