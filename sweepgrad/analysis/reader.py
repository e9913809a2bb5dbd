"""Each cell's result, read from a sweep's folder. A driver, a job or a later command may ask at any time.

The terminal, the report, W&B and Python all get their results here, so this is where secrets are hidden.
"""

from collections.abc import Collection
from dataclasses import replace

from sweepgrad.analysis import baseline, best, divergence, seeds, shared_verdicts
from sweepgrad.analysis.verdicts import Verdicts, without_secrets
from sweepgrad.diagnosis.causes import collective_mismatch
from sweepgrad.folder import provenance
from sweepgrad.folder.files import Json, read_json
from sweepgrad.folder.plan import Plan
from sweepgrad.folder.store import Store
from sweepgrad.ledger.collectives import Mismatch
from sweepgrad.results import FIELDS, CellResult, SweepResult
from sweepgrad.spec.cell import Skip


class Reader:
    """Keeps the results that are final, so it can be asked again and again while a sweep runs."""

    def __init__(
        self, store: Store, plan: Plan | None = None, outdated: Collection[str] = (), rejudge: bool = False
    ) -> None:
        """Cells that are `outdated` are read as if they had not run."""
        self._outdated = outdated
        self.store, self.plan = store, plan or store.plan()
        self._verdicts = Verdicts(store, self.plan, rejudge)
        self._baselines = baseline.pinned(self.plan)
        self._final: dict[str, CellResult] = {}

    def results(self) -> SweepResult:
        plan = self.plan
        cells, references = ([self.cell(cell) for cell in some] for some in (plan.cells, plan.references))
        command = plan.secrets.command(plan.command)
        origin = provenance.read(self.store, references + cells)
        results = SweepResult(plan.format, plan.name, command, plan.varying, cells, references, self.store.path, origin)
        asked = plan.secrets.hide({"question": plan.question, "see_also": plan.see_also}, common=False)
        results = replace(results, seed_groups=seeds.groups(results), audits=list(map(self.cell, plan.audits)), **asked)
        return best.choose(results, plan.best_by) if plan.best_by else results

    def cell(self, cell: str) -> CellResult:
        """Its `verdict` is None until the cell and its reference have ended, and `metric_changes` awaits a baseline."""
        result = self._cell(cell)
        if self.plan.baseline is None:
            return result
        pinned = self._baselines.get(cell)
        changes = _changes(result.metrics, self._cell(pinned).metrics) if pinned else {}
        return replace(result, baseline=pinned, metric_changes=changes)

    def _cell(self, cell: str) -> CellResult:
        if cell in self._final:
            return self._final[cell]
        entry = self.plan.entries[cell]
        planned = {
            "id": cell,
            "label": self.plan.label(cell),
            "keys": self.plan.keys(cell),
            "reference": entry.reference,
            "verdict_from": entry.audit,
            "script_config": (entry.settings.script and read_json(self.store.cell(cell).config_file)) or {},
            "command": self.plan.secrets.command(entry.command),
        }
        found = without_secrets(self._found(cell), self.plan.secrets)
        if cell not in self._outdated:
            found |= divergence.of(self.store.cell(cell))
        config = {key: self.plan.shown(cell, key) for key in vars(entry.settings)}
        config |= {"micro_batch": entry.settings.largest_piece} | found.pop("resolved", {})
        result = CellResult.from_json(planned | found | {"config": config})
        if result.verdict:
            self._final[cell] = result
        return result

    def _record(self, cell: str) -> Json | None:
        return None if cell in self._outdated else self.store.cell(cell).record()

    def _found(self, cell: str) -> Json:
        """The fields that the cell's run and its verdict have filled in so far."""
        entry = self.plan.entries[cell]
        if entry.skipped:
            why = entry.settings.impossible()
            return _skipped(Skip(why.id if why else "skipped", entry.skipped))
        record = self._record(cell)
        if record is None:
            return {}
        if record.get("skipped"):
            return _skipped(Skip(**record["skipped"]))
        if error := record.get("error"):
            return {
                "verdict": "failed",
                "error": error | {"log": str(self.store.path / error["log"])},
                "provenance": record.get("provenance"),
            } | (_of_a_mismatch(Mismatch(**record["mismatch"])) if record.get("mismatch") else {})
        found = {name: record.get(name) for name, declared in FIELDS.items() if declared.measured}
        found |= {"metrics": record["metrics"], "resolved": record["resolved"]}
        found["logged"] = record.get("logged", [])
        reference = self._record(entry.reference) if entry.reference else None
        if entry.settings.is_plain:
            found |= shared_verdicts.of(record, self._cell(entry.audit) if entry.audit else None, self.plan)
        elif reference or not entry.reference:
            found |= self._verdicts.of(cell, record, reference)
            found["metric_changes"] = _changes(record["metrics"], (reference or {}).get("metrics", {}))
        return shared_verdicts.saying_if_stopped(found) if found.get("verdict") else found


def _of_a_mismatch(found: Mismatch) -> Json:
    """The cause of a failure. It was proven while the ranks ran, and they left no ledgers to judge."""
    lines = [{"site": site, "text": text} for site, text in found.lines]
    site = lines[0]["site"] if lines else None
    cause = {
        "id": collective_mismatch.CAUSE.id,
        "kind": collective_mismatch.CAUSE.kind,
        "evidence": f"{found.text} ({site})" if site else found.text,
        "fix": collective_mismatch.FIXES[found.how],
        "site": site,
        "lines": lines,
    }
    return {"causes": [cause], "first_step": found.step}


def _skipped(why: Skip) -> Json:
    return {"verdict": "skipped", "reason": why.text, "remarks": [{"kind": "skip", "id": why.id, "text": why.text}]}


def _changes(metrics: Json, reference: Json) -> Json:
    return {
        name: value - reference[name] for name, value in metrics.items() if None not in (value, reference.get(name))
    }
