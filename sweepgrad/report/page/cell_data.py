"""What the page's scripts are told about each cell, kept small since a sweep may have thousands."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from sweepgrad.folder.files import Json
from sweepgrad.folder.store import CellFolder, Store
from sweepgrad.report import findings, words
from sweepgrad.report.formats import source
from sweepgrad.report.page.curves import rounded
from sweepgrad.results import FIELDS, CellResult, SweepResult
from sweepgrad.spec.cell import KEYS, LAYOUT_KEYS
from sweepgrad.spec.values import show

COLUMNS = {name: declared.column for name, declared in FIELDS.items() if declared.column}
FIGURES = (*COLUMNS, "first_step", "loss")


class CellData:
    """A cell refers by number to the lists here, which the page gets once."""

    def __init__(self, results: SweepResult, found: list[findings.SweepFinding]) -> None:
        self.results, self.store = results, Store(results.dir)
        self.keys = results.varying or list(LAYOUT_KEYS)
        self.metrics = findings.metric_names(results)
        # Of another cell's settings, only those that differ from these are sent.
        self.usual = dict(dotted(results.cells[0].config))
        self.texts: dict[str, int] = {}  # Many cells share a few fixes, notes and tracebacks.
        # For each key, the number of each value: in grid order, and last those that only a reference takes.
        self.values: dict[str, dict[str, int]] = {key: {} for key in self.keys}
        for cell in results.cells + results.references:
            self._value_numbers(cell)
        self._asked = {cell.id for cell in results.cells}
        self._findings: dict[str, list[int]] = defaultdict(list)  # by cell
        for number, finding in enumerate(found, 1):
            for cell in finding.cells:
                self._findings[cell.id].append(number)

    def of(self, cell: CellResult) -> Json:
        fields = self._settings(cell) | self._verdict(cell) | self._run(cell)
        return {name: value for name, value in fields.items() if value not in (None, [])}

    def _settings(self, cell: CellResult) -> Json:
        settings = dict(dotted(cell.config))
        names = [name for name in self.usual | settings if name not in self.keys]
        return {
            "id": cell.id,
            "label": None if cell.id in self._asked else cell.label,
            "at": self._value_numbers(cell),
            "unusual": [[name, settings.get(name)] for name in names if self.usual.get(name) != settings.get(name)],
            "reference": cell.reference,
            "baseline": cell.baseline,
            "faults": [[setting, self._text(meaning)] for setting, meaning in _idle_faults(cell)],
        }

    def _verdict(self, cell: CellResult) -> Json:
        text = self._text
        return {
            "verdict": "unreferenced" if words.lacks_only_a_reference(cell) else cell.verdict,
            "findings": self._findings.get(cell.id),
            "causes": [
                [cause.id, cause.kind, text(cause.evidence), text(cause.fix), text(source(cause.lines))]
                for cause in cell.causes
            ],
            "checks": [
                [check.name, check.answer, rounded(check.error), rounded(check.limit), text(check.detail)]
                for check in cell.checks
            ],
            "reason": text(cell.reason),
            "divergence": text(cell.divergence),
            "unjudged": [text(remark.text) for remark in findings.blind_spots(cell)],
            "notes": [text(note) for note in cell.notes],
        }

    def _run(self, cell: CellResult) -> Json:
        text, error, common = self._text, cell.error, self.results.provenance
        origin = {name: own for name, own in (cell.provenance or {}).items() if own not in (None, common.get(name))}
        return {
            "hardware": text(findings.ran_on(cell)),
            "caveat": text(cell.timing_caveat),
            "metrics": [rounded(cell.metrics.get(name)) for name in self.metrics],
            "not_finite": [place for place, name in enumerate(self.metrics) if cell.metrics.get(name, 0) is None],
            "changes": [rounded(cell.metric_changes.get(name)) for name in self.metrics],
            "error": error and [error.rank, text(error.exception), text(error.traceback), self.inside(error.log)],
            "logs": text("\n".join(_logs(self.store.cell(cell.id)))),
            "provenance": text("\n".join(f"{name}: {value}" for name, value in dotted(origin))),
            "command": cell.command,
            **{name: rounded(getattr(cell, name)) for name in FIGURES},
        }

    def inside(self, log: str) -> str:
        """A path from the sweep's folder stays right when the folder is moved or mailed."""
        folder = self.results.dir
        return str(Path(log).relative_to(folder)) if Path(log).is_relative_to(folder) else log

    def _text(self, said: str | None) -> int | None:
        return self.texts.setdefault(said, len(self.texts)) if said else None

    def _value_numbers(self, cell: CellResult) -> list[int]:
        own = cell.keys or cell.config
        return [known.setdefault(show(own[key]), len(known)) for key, known in self.values.items()]


def dotted(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    """Each under the name that one types, as in `task_args.model.width`."""
    for name, value in values.items():
        if isinstance(value, dict):
            yield from dotted(value, f"{prefix}{name}.")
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
