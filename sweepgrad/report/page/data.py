"""What the page's scripts are told about a sweep: results.json, less what they do not show."""

import shlex
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from sweepgrad.errors import BadInput
from sweepgrad.folder.files import Json
from sweepgrad.folder.store import CellFolder, Store
from sweepgrad.report import findings, tuning, words
from sweepgrad.report.answer import answer
from sweepgrad.report.formats import source
from sweepgrad.report.page.curves import rounded
from sweepgrad.results import FIELDS, CellResult, SweepResult, unique
from sweepgrad.spec import launch
from sweepgrad.spec.cell import KEYS, LAYOUT_KEYS
from sweepgrad.spec.values import show

COLUMNS = {name: declared.column for name, declared in FIELDS.items() if declared.column}
BEST = ("metric", "label", "cells", "tied_with", "direction")
FIGURES = (*COLUMNS, "first_step", "loss")


def title(results: SweepResult) -> str:
    """A sweep is known by its folder's name, and an audit by its script."""
    scripts = dict.fromkeys(cell.config.get("script") for cell in results.cells)
    names = list(dict.fromkeys(_script_name(script) if script else None for script in scripts))
    return names[0] if len(names) == 1 and names[0] else results.name


def _script_name(script: str) -> str | None:
    try:
        words = launch.without_python(launch.split_variables(shlex.split(script.replace("\\\n", "")))[1])
    except (ValueError, BadInput):  # Hiding a secret may have taken a quote with it.
        return None
    return next((Path(word).name for word in words if word != "-m"), None)


def _settings(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    """Each under the name that one types, as in `task_args.model.width`."""
    for name, value in values.items():
        if isinstance(value, dict):
            yield from _settings(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", show(value)


def _logs(folder: CellFolder) -> list[str]:
    """The ranks' own in their order, and then those of a script's replays."""
    names = (log.name for log in folder.path.glob("*.log"))
    return sorted(names, key=lambda name: (name.rpartition("-")[0], len(name), name))


def _idle_faults(cell: CellResult) -> list[list[str]]:
    """Settings that are wrong on purpose, in a cell whose verdict does not warn of them."""
    if cell.verdict not in ("equivalent", "inconclusive"):
        return []
    settings = ((name, show(cell.config.get(name)), key.faults) for name, key in KEYS.items() if key.faults)
    return [[f"{name}={value}", faults[value].replace("`", "")] for name, value, faults in settings if value in faults]


def describe(results: SweepResult) -> Json:
    cells = unique(results.references + results.cells)
    asked, tuned = {cell.id for cell in results.cells}, tuning.of_sweep(results)
    keys = results.varying or list(LAYOUT_KEYS)
    metrics, found = findings.metric_names(results), findings.findings(results)
    numbers: dict[str, list[int]] = defaultdict(list)
    for number, finding in enumerate(found, 1):
        for cell in finding.cells:
            numbers[cell.id].append(number)
    store, usual = Store(results.dir), dict(_settings(results.cells[0].config))
    texts: dict[str, int] = {}

    def text(said: str | None) -> int | None:
        """Thousands of cells share a few fixes, notes and tracebacks, so each is sent once."""
        return texts.setdefault(said, len(texts)) if said else None

    def values(cell: CellResult) -> list[str]:
        return [show((cell.keys or cell.config)[key]) for key in keys]

    def inside(log: str) -> str:
        """A path from the sweep's folder stays right when the folder is moved or mailed."""
        return str(Path(log).relative_to(results.dir)) if Path(log).is_relative_to(results.dir) else log

    # Each key's values in grid order. A value that only a reference takes comes last.
    levels = [list(dict.fromkeys(column)) for column in zip(*map(values, results.cells + cells), strict=True)]
    places = [{value: place for place, value in enumerate(level)} for level in levels]

    def brief(cell: CellResult) -> Json:
        error, settings = cell.error, dict(_settings(cell.config))
        unusual = (name for name in usual | settings if name not in keys and usual.get(name) != settings.get(name))
        origin = _settings(
            {k: v for k, v in (cell.provenance or {}).items() if v not in (None, results.provenance.get(k))}
        )
        fields = {
            "id": cell.id,
            "label": None if cell.id in asked else cell.label,
            "at": [place[value] for place, value in zip(places, values(cell), strict=True)],
            "unusual": [[name, settings.get(name)] for name in unusual],
            "reference": cell.reference,
            "baseline": cell.baseline,
            "faults": [[setting, text(meaning)] for setting, meaning in _idle_faults(cell)],
            "verdict": "unreferenced" if words.lacks_only_a_reference(cell) else cell.verdict,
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
            "notes": [text(note) for note in cell.notes],
            "hardware": text(findings.ran_on(cell)),
            "caveat": text(cell.timing_caveat),
            "metrics": [rounded(cell.metrics.get(name)) for name in metrics],
            "not_finite": [place for place, name in enumerate(metrics) if cell.metrics.get(name, 0) is None],
            "changes": [rounded(cell.metric_changes.get(name)) for name in metrics],
            "error": error and [error.rank, text(error.exception), text(error.traceback), inside(error.log)],
            "logs": text("\n".join(_logs(store.cell(cell.id)))),
            "provenance": text("\n".join(f"{name}: {value}" for name, value in origin)),
            "command": cell.command,
            **{name: rounded(getattr(cell, name)) for name in FIGURES},
        }
        return {name: value for name, value in fields.items() if value not in (None, [])}

    described = [brief(cell) for cell in cells]
    return {
        "name": results.name,
        "title": title(results),
        "command": results.command,
        "tally": findings.tally(results),
        "setting": findings.setting(results),
        "keys": [{"name": key, "values": level} for key, level in zip(keys, levels, strict=True)],
        "usual": [[name, value] for name, value in usual.items() if name not in keys],
        "metrics": metrics,
        "metric_kind": words.metric_kind(results),
        "no_reference": words.NO_REFERENCE,
        "kinds": words.KINDS,
        "columns": [
            {"name": name, "legend": words.LEGEND.get(name)} | (vars(COLUMNS[name]) if name in COLUMNS else {})
            for name in FIELDS
            if name in COLUMNS or name == "metrics"
        ],
        "findings": [
            vars(f) | {"cells": len(f.cells), "lines": source(f.lines), "log": f.log and inside(f.log)} for f in found
        ],
        "remarks": findings.remarks(results),
        "fastest": None if tuned else findings.fastest(results),
        "question": tuning.QUESTION if tuned else results.question,
        "answer": tuned or answer(results) or list(filter(None, [findings.best(results)])),
        "see_also": results.see_also,
        "best": results.best and {name: getattr(results.best, name) for name in BEST},
        "seed_groups": [
            {"label": group.label, "cells": group.cells, "seeds": group.seeds}
            | {name: [rounded(getattr(group, name).get(metric)) for metric in metrics] for name in ("mean", "std")}
            for group in results.seed_groups
        ],
        "provenance": list(_settings({name: value for name, value in results.provenance.items() if value is not None})),
        "cells": described,
        "texts": list(texts),
    }
