"""verdict.json: hand a cell's ledgers to the diagnosis once, and keep what it says."""

import contextlib
import re
from dataclasses import replace

from sweepgrad.diagnosis.against import gather as against
from sweepgrad.diagnosis.answers import Answer, Aspect, Remark
from sweepgrad.diagnosis.evidence import Evidence, of_script, of_task
from sweepgrad.diagnosis.evidence.resume import Resume
from sweepgrad.diagnosis.judge import judge
from sweepgrad.diagnosis.notes import small_copy
from sweepgrad.diagnosis.verdict import Verdict
from sweepgrad.folder.files import Json, finite, read_json, write_json
from sweepgrad.folder.plan import FORMAT, Plan
from sweepgrad.folder.store import Store
from sweepgrad.ledger import Fact, Ledger, Seen
from sweepgrad.secrets.hidden import Secrets
from sweepgrad.spec import inputs


class Verdicts:
    def __init__(self, store: Store, plan: Plan, rejudge: bool = False) -> None:
        """`rejudge`: apply today's rules to cells that have a verdict already."""
        self.store, self.plan, self.rejudge = store, plan, rejudge
        # Cells that share a reference mostly come one after another, so the last one's ledgers are kept.
        self._reference: tuple[str, Ledger | None] | None = None

    def of(self, cell: str, record: Json, reference: Json | None) -> Json:
        """The verdict's fields of a result. They stand until the cell or its reference runs again."""
        basis, file = [record["stamp"], reference and reference["stamp"]], self.store.cell(cell).verdict_file
        kept = read_json(file) or {}
        if is_older(record):
            return _as_it_was_judged(kept if kept.get("basis", [None])[0] == record["stamp"] else None)
        if self.rejudge or kept.get("basis") != basis:
            kept = {"basis": basis} | self.anew(cell, reference)
            with contextlib.suppress(OSError):  # A folder that is full or someone else's can still be read.
                write_json(file, kept, durable=False)
        return kept

    def anew(self, cell: str, reference: Json | None) -> Json:
        """`reference` is its reference's record."""
        evidence, settings = self.evidence(cell, reference), self.plan.entries[cell].settings
        if settings.resume_with is not None:
            resume = Resume(self.store.cell(cell).resume.read_runs(settings.world_size))
            others = [replace(other, resume=resume) for other in evidence.others]
            evidence = replace(evidence, resume=resume, others=others)
        verdict, notes = judge(evidence), []
        asked, used = self.plan.entries[cell].settings.amp, evidence.precision.used
        if evidence.main and used and asked not in ("fp32", used):
            text = f"amp={asked} was asked for, but the script's forward ran in {used}."
            notes.append(Remark("precision_unused", text, about=text))
        fields: Json = finite(without_secrets(_fields(verdict, notes, small_copy(evidence)), self.plan.secrets))
        return fields

    def evidence(self, cell: str, reference_record: Json | None) -> Evidence:
        entry, folder = self.plan.entries[cell], self.store.cell(cell)
        own = folder.read_ledger(entry.settings.world_size)
        assert own is not None
        reference: Ledger | None = None
        error = (reference_record or {}).get("error")
        if entry.reference == cell:
            reference = own
        elif entry.reference and reference_record and not error:
            if self._reference is None or self._reference[0] != reference_record["stamp"]:
                ranks = self.plan.entries[entry.reference].settings.world_size
                self._reference = (reference_record["stamp"], self.store.cell(entry.reference).read_ledger(ranks))
            _, reference = self._reference
        if entry.settings.script is None:
            return of_task.gather(own, reference)
        if changed := inputs.conflicts(folder.inputs(), self.store.cell(entry.reference or cell).inputs()):
            own.ranks[0].append(Fact(Seen.UNJUDGEABLE, inputs.changed_meanwhile(changed)))
        why = error and error["exception"].partition("\n")[0]
        if entry.settings.against:
            return against.gather(own, folder.read_replays(), reference, why)
        return of_script.gather(own, folder.read_replays(), reference, why, entry.trusted)


def is_older(record: Json) -> bool:
    """The cell ran under an earlier format, whose ledgers lack what today's checks compare."""
    return bool(record.get("format", 0) < FORMAT)


def _as_it_was_judged(kept: Json | None) -> Json:
    if kept is None:
        doubt = Remark(
            "never_judged", "An earlier release ran this cell and did not judge it. Run it into a new folder."
        )
        return _fields(Verdict({"gradient": Answer("unknown", doubts=[doubt])}, [], None, []), [])
    return kept if "remarks" in kept else kept | {"remarks": _remarks_of_an_early_verdict(kept)}


def without_secrets(fields: Json, secrets: Secrets) -> Json:
    """Any fields of a result. Errors and lines of code are the user's own text, and the rest is sweepgrad's."""
    secrets = secrets.with_those_in(fields)
    hidden: Json = secrets.hide(fields, common=False)
    if error := fields.get("error"):
        hidden["error"] = secrets.hide(error) | {"log": error["log"]}
    for cause in hidden.get("causes", ()):
        for line in cause.get("lines", ()):
            line["text"] = secrets.hide(line["text"])
    return hidden


def _fields(verdict: Verdict, more_notes: list[Remark], copy: Remark | None = None) -> Json:
    answers = verdict.answers.values()
    doubts = list(dict.fromkeys(remark for answer in answers if answer.status == "unknown" for remark in answer.doubts))
    unjudged, notes = [remark for answer in answers for remark in answer.unjudged], verdict.notes + more_notes
    unjudged = [copy, *unjudged] if copy else unjudged
    kinds = {"doubt": doubts, "unjudged": unjudged, "note": notes}
    return {
        "verdict": verdict.word,
        "reason": " ".join(doubt.text for doubt in doubts) if verdict.word == "inconclusive" else None,
        "causes": [
            {name: getattr(cause, name) for name in ("id", "kind", "evidence", "fix", "site")}
            | {"lines": [{"site": site, "text": text} for site, text in cause.lines]}
            for cause in verdict.causes
        ],
        "checks": [
            {
                "name": name,
                "answer": answer.status,
                "error": answer.gap and answer.gap.error,
                "limit": answer.gap and answer.gap.tolerance,
                "detail": answer.detail,
            }
            for name, answer in verdict.answers.items()
        ],
        "side_by_side": list(map(_side_by_side, verdict.table)),
        "matched": [list(pair) for pair in verdict.matched],
        "first_step": min((cause.step for cause in verdict.causes), default=None),
        "grad_error": verdict.gap and verdict.gap.error,
        "tolerance": verdict.gap and verdict.gap.tolerance,
        "precision_error": verdict.precision_error,
        "unjudged": list(dict.fromkeys(remark.text for remark in doubts + unjudged)),
        "notes": list(dict.fromkeys(remark.text for remark in notes)),
        "remarks": [{"kind": kind} | vars(remark) for kind, some in kinds.items() for remark in dict.fromkeys(some)],
    }


def _side_by_side(aspect: Aspect) -> Json:
    own, other = (side.site and side.site.partition(" > ")[0] for side in (aspect.own, aspect.other))
    values = {"value": aspect.own.value, "site": own, "other_value": aspect.other.value, "other_site": other}
    return {"name": aspect.name, "answer": aspect.answer} | values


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
