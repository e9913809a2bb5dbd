"""verdict.json: hand a cell's ledgers to the diagnosis once, and keep what it says."""

import contextlib
import re

from sweepgrad.diagnosis import script, task
from sweepgrad.diagnosis.verdict import Verdict
from sweepgrad.folder.files import Json, finite, read_json, write_json
from sweepgrad.folder.plan import Plan
from sweepgrad.folder.store import Store
from sweepgrad.ledger import Ledger


class Verdicts:
    def __init__(self, store: Store, plan: Plan) -> None:
        self.store, self.plan = store, plan
        # Cells that share a reference mostly come one after another, so the last one's ledgers are kept.
        self._reference: tuple[str, Ledger | None, Ledger | None] | None = None

    def of(self, cell: str, record: Json, reference: Json | None) -> Json:
        """The verdict's fields of a result. They stand until the cell or its reference runs again."""
        basis, file = [record["stamp"], reference and reference["stamp"]], self.store.cell(cell).verdict_file
        kept = read_json(file)
        if kept is None or kept.get("basis") != basis:
            kept = finite({"basis": basis} | _fields(self._judge(cell, reference)))
            with contextlib.suppress(OSError):  # A folder that is full or someone else's can still be read.
                write_json(file, kept, durable=False)
        return kept if "remarks" in kept else kept | {"remarks": _remarks_of_an_early_verdict(kept)}

    def _judge(self, cell: str, reference_record: Json | None) -> Verdict:
        entry, folder = self.plan.entries[cell], self.store.cell(cell)
        own = folder.read_ledger(entry.settings.world_size)
        assert own is not None
        reference, quiet_reference = None, None
        failed = bool(reference_record and reference_record.get("error"))
        if entry.reference and reference_record and not failed:
            if self._reference is None or self._reference[0] != reference_record["stamp"]:
                read = self.store.cell(entry.reference).read_ledger
                self._reference = (reference_record["stamp"], read(1), read(1, quiet=True))
            _, reference, quiet_reference = self._reference
        if entry.settings.script is None:
            return task.judge(own, reference)
        runs = script.Runs(own, folder.read_ledger(entry.settings.world_size, quiet=True))
        verdict = script.judge(runs, script.Runs(reference, quiet_reference) if reference else None, failed)
        asked, used = entry.settings.amp, {fact.value for fact in own.facts("precision")}
        if used and asked != "fp32" and asked not in used:
            text = f"amp={asked} was asked for, but the script's forward ran in {', '.join(sorted(used))}."
            verdict.note("precision_unused", text, about=text)
        return verdict


def _fields(verdict: Verdict) -> Json:
    kinds = {"doubt": verdict.doubts, "unjudged": verdict.unjudged, "note": verdict.notes}
    return {
        "verdict": verdict.word,
        "reason": " ".join(doubt.text for doubt in verdict.doubts) if verdict.word == "inconclusive" else None,
        "causes": [
            {name: getattr(cause, name) for name in ("id", "kind", "evidence", "fix", "site")}
            for cause in verdict.causes
        ],
        "first_step": min((cause.step for cause in verdict.causes), default=None),
        "grad_error": verdict.gap and verdict.gap.error,
        "tolerance": verdict.gap and verdict.gap.tolerance,
        "precision_error": verdict.precision_error,
        "unjudged": list(dict.fromkeys(remark.text for remark in verdict.doubts + verdict.unjudged)),
        "notes": list(dict.fromkeys(remark.text for remark in verdict.notes)),
        "remarks": [{"kind": kind} | vars(remark) for kind, some in kinds.items() for remark in dict.fromkeys(some)],
    }


def _remarks_of_an_early_verdict(kept: Json) -> list[Json]:
    """The first release kept only the texts. Those can no longer change, so their words can stand in for ids."""
    kinds = {text: "doubt" if text in (kept["reason"] or "") else "unjudged" for text in kept["unjudged"]}
    return [
        {
            "kind": kind,
            "id": "clip_rate" if text.startswith("Your own threshold") else "unnamed",
            "text": text,
            "about": re.sub(r"[\d.%]", "", text),
        }
        for text, kind in (kinds | dict.fromkeys(kept["notes"], "note")).items()
    ]
