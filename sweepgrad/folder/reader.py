"""Each cell's result, read from a sweep's folder. A driver, a job or a later command may ask at any time."""

import contextlib
from dataclasses import asdict

from sweepgrad import ledger
from sweepgrad.diagnosis import script, task
from sweepgrad.diagnosis.verdict import Verdict
from sweepgrad.folder.files import Json, finite, read_json, read_lines, write_json
from sweepgrad.folder.plan import Plan
from sweepgrad.folder.store import FORMAT, Store
from sweepgrad.ledger import Ledger

MEASURED = (
    "effective_batch",
    "examples_seen",
    "loss",
    "samples_per_second",
    "speed_error",
    "timing_caveat",
    "peak_memory_bytes",
    "syncs_per_step",
    "clipped_steps",
    "skipped_steps",
)
UNJUDGED: Json = dict.fromkeys(("verdict", "reason", "first_step", "grad_error", "tolerance", "precision_error"))


def read_ledger(store: Store, cell: str, ranks: int, quiet: bool = False) -> Ledger | None:
    paths = [store.cell(cell).ledger(rank, quiet) for rank in range(ranks)]
    return Ledger(map(ledger.decode, read_lines(path)) for path in paths) if all(p.exists() for p in paths) else None


class Results:
    """Keeps the results that are final, so it can be asked again and again while a sweep runs."""

    def __init__(self, store: Store, plan: Plan | None = None) -> None:
        self.store, self.plan = store, plan or store.plan()
        self._final: dict[str, Json] = {}
        self._reference: tuple[str, Ledger | None, Ledger | None] | None = None

    def cell(self, cell: str) -> Json:
        """One entry of results.json. Its `verdict` is None until the cell and its reference have ended."""
        if cell in self._final:
            return self._final[cell]
        entry, folder = self.plan.entries[cell], self.store.cell(cell)
        record = None if entry.skipped else folder.record()
        result = self._blank(cell)
        if entry.skipped:
            result |= {"verdict": "skipped", "reason": entry.skipped}
        elif record and record.get("error"):
            result |= {
                "verdict": "failed",
                "error": record["error"] | {"log": str(self.store.path / record["error"]["log"])},
            }
        elif record:
            result |= {name: record.get(name) for name in MEASURED} | {"metrics": record["metrics"]}
            result["config"] |= record["resolved"]
            reference = self.store.cell(entry.reference).record() if entry.reference else None
            if reference or not entry.reference:
                result |= self._verdict(cell, record, reference)
                result["metric_changes"] = _changes(record["metrics"], (reference or {}).get("metrics", {}))
        if result["verdict"]:
            self._final[cell] = result
        return result

    def document(self) -> Json:
        """The whole of results.json."""
        return {
            "format": FORMAT,
            "name": self.plan.name,
            "command": self.plan.command,
            "varying": self.plan.varying,
            "cells": [self.cell(cell) for cell in self.plan.cells],
            "references": [self.cell(cell) for cell in self.plan.references],
        }

    def _blank(self, cell: str) -> Json:
        entry = self.plan.entries[cell]
        settings = entry.settings
        derived = -(-settings["effective_batch"] // (settings["world_size"] * settings["accum_steps"]))
        return {
            "id": cell,
            "label": self.plan.label(cell),
            "keys": self.plan.keys(cell),
            "config": settings | {"micro_batch": settings["micro_batch"] or derived},
            "reference": entry.reference,
            **UNJUDGED,
            "causes": [],
            "unjudged": [],
            "notes": [],
            "metrics": {},
            "metric_changes": {},
            **dict.fromkeys(MEASURED),
            "error": None,
            "command": entry.command,
        }

    def _verdict(self, cell: str, record: Json, reference: Json | None) -> Json:
        """Judged once, then kept beside the record for as long as neither run is repeated."""
        basis, file = [record["stamp"], reference and reference["stamp"]], self.store.cell(cell).verdict_file
        kept = read_json(file)
        if kept is None or kept.get("basis") != basis:
            kept = finite({"basis": basis} | _fields(self._judge(cell, reference)))
            with contextlib.suppress(OSError):  # A folder that is full or someone else's can still be read.
                write_json(file, kept, durable=False)
        return {name: value for name, value in kept.items() if name != "basis"}

    def _judge(self, cell: str, record: Json | None) -> Verdict:
        entry = self.plan.entries[cell]
        ranks = entry.settings["world_size"]
        own = read_ledger(self.store, cell, ranks)
        assert own is not None
        reference, quiet_reference = None, None
        if entry.reference and record and not record.get("error"):
            if self._reference is None or self._reference[0] != record["stamp"]:
                main, quiet = (read_ledger(self.store, entry.reference, 1, quiet) for quiet in (False, True))
                self._reference = (record["stamp"], main, quiet)
            _, reference, quiet_reference = self._reference
        if entry.settings["script"] is None:
            return task.judge(own, reference)
        quiet = read_ledger(self.store, cell, ranks, quiet=True)
        twin = script.Runs(reference, quiet_reference) if reference else None
        verdict = script.judge(script.Runs(own, quiet), twin, twin_failed=bool(record and record.get("error")))
        asked, used = entry.settings["amp"], {fact.value for fact in own.facts("precision")}
        if used and asked != "fp32" and asked not in used:
            verdict.notes.append(
                f"amp={asked} was asked for, but the script's forward ran in {', '.join(sorted(used))}."
            )
        return verdict


def _fields(verdict: Verdict) -> Json:
    return {
        "verdict": verdict.word,
        "reason": " ".join(verdict.doubts) if verdict.word == "inconclusive" else None,
        "causes": [
            {name: asdict(cause)[name] for name in ("id", "kind", "evidence", "fix", "site")}
            for cause in verdict.causes
        ],
        "first_step": min((cause.step for cause in verdict.causes), default=None),
        "grad_error": verdict.gap and verdict.gap.error,
        "tolerance": verdict.gap and verdict.gap.tolerance,
        "precision_error": verdict.precision_error,
        "unjudged": list(dict.fromkeys(verdict.doubts + verdict.unjudged)),
        "notes": list(dict.fromkeys(verdict.notes)),
    }


def _changes(metrics: Json, reference: Json) -> Json:
    return {
        name: value - reference[name] for name, value in metrics.items() if None not in (value, reference.get(name))
    }
