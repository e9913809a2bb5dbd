"""What the page's scripts are told about a sweep: results.json, less what they do not show."""

import shlex
from collections.abc import Iterator
from pathlib import Path

from sweepgrad.analysis.tuning import saved
from sweepgrad.errors import BadInput
from sweepgrad.folder.files import Json
from sweepgrad.folder.store import Store
from sweepgrad.report import checks, findings, search, speed, tuning, two_commands, words
from sweepgrad.report.answer import answer
from sweepgrad.report.formats import source
from sweepgrad.report.headline import headline
from sweepgrad.report.page import tuning_data
from sweepgrad.report.page.cell_data import CellData, dotted
from sweepgrad.report.page.curves import rounded
from sweepgrad.results import FIELDS, CellResult, SeedGroup, SweepResult, unique
from sweepgrad.spec import launch

BEST = ("metric", "label", "cells", "tied_with", "direction")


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


def describe(results: SweepResult) -> Json:
    tuned = saved(Store(results.dir), results)
    if tuned:
        results = tuning_data.as_it_was_timed(results, tuned)
    found = findings.findings(results)
    cells = CellData(results, found)
    described = [cells.of(cell) for cell in unique(results.references + results.cells)]
    return {
        "name": results.name,
        "title": title(results),
        "command": results.command,
        "tally": tuning.tally(tuned) if tuned else headline(results),
        "tuning": tuned and tuning_data.describe(tuned),
        "checks": checks.CHECKS,
        "answers": checks.ANSWERS,
        "setting": findings.setting(results),
        "keys": [{"name": key, "values": list(values)} for key, values in cells.values.items()],
        "usual": [[name, value] for name, value in cells.usual.items() if name not in cells.keys],
        "metrics": cells.metrics,
        "metric_kind": words.metric_kind(results),
        "no_reference": words.NO_REFERENCE,
        "kinds": words.KINDS,
        "columns": list(_columns(results)),
        "side_by_side": [_side_by_side(cell, results) for cell in two_commands.held_against(results)],
        "two_scripts": two_commands.not_held_against(results.cells),
        "findings": [_finding(finding, cells) for finding in found],
        "remarks": findings.remarks(results),
        "fastest": None if tuned else speed.fastest(results),
        "question": tuning.QUESTION if tuned else results.question,
        "answer": tuning.sentences(tuned, with_times=False) if tuned else _answer(results),
        "see_also": results.see_also,
        "best": results.best and {name: getattr(results.best, name) for name in BEST},
        "seed_groups": [_seed_group(group, cells.metrics) for group in results.seed_groups],
        "provenance": list(dotted({name: value for name, value in results.provenance.items() if value is not None})),
        "cells": described,
        "texts": list(cells.texts),
    }


def _answer(results: SweepResult) -> list[str]:
    return answer(results) or list(filter(None, [search.best(results)]))


def _side_by_side(cell: CellResult, results: SweepResult) -> Json:
    return {
        "label": cell.label if results.varying else None,
        "lines": [vars(line) | {"mark": two_commands.MARKS[line.answer]} for line in cell.side_by_side],
        "matching": "\n".join(two_commands.matching(cell)) or None,
    }


def _columns(results: SweepResult) -> Iterator[Json]:
    for name, declared in FIELDS.items():
        if declared.column or name == "metrics":
            how = vars(declared.column) if declared.column else {}
            yield {"name": name, "legend": words.legend(name, results.references + results.cells)} | how


def _finding(finding: findings.SweepFinding, cells: CellData) -> Json:
    log = finding.log and cells.inside(finding.log)
    return vars(finding) | {"cells": len(finding.cells), "lines": source(finding.lines), "log": log}


def _seed_group(group: SeedGroup, metrics: list[str]) -> Json:
    return {
        "label": group.label,
        "cells": group.cells,
        "seeds": group.seeds,
        "mean": [rounded(group.mean.get(metric)) for metric in metrics],
        "std": [rounded(group.std.get(metric)) for metric in metrics],
    }
