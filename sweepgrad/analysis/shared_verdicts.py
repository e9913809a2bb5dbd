"""The verdict of a script that ran without the recorder: that of its layout's audit, with what that leaves open."""

import json

from sweepgrad.folder.files import Json
from sweepgrad.folder.plan import Plan
from sweepgrad.results import CellResult, Remark
from sweepgrad.spec.cell import OF_A_TRAINING
from sweepgrad.spec.values import counted, show

OF_THE_AUDIT = (
    "verdict reason causes checks side_by_side matched first_step grad_error tolerance precision_error "  # noqa: SIM905
    "unjudged notes remarks".split()
)
NO_PROBE = "With probe=false nothing is checked. For a verdict, leave that key out."


def of(record: Json, audit: CellResult | None, plan: Plan) -> Json:
    """The verdict's fields of a result. Empty while the audit is still to end."""
    if audit is None:
        fields = _inconclusive("no_probe", NO_PROBE)
    elif audit.verdict is None:
        return {}
    elif audit.error:
        why = audit.error.exception.partition("\n")[0]
        fields = _inconclusive("audit_failed", f'The audit of its layout failed: "{why}" See {audit.error.log}.')
    else:
        fields = {name: value for name, value in audit.to_json().items() if name in OF_THE_AUDIT}
        fields["remarks"] = [remark for remark in fields["remarks"] if remark["id"] != "stopped"]
        fields = json.loads(json.dumps(fields).replace("aise steps", "aise audit_steps"))  # as advice to raise it
        fields["notes"] = [remark["text"] for remark in fields["remarks"] if remark["kind"] == "note"]
        fields = _with(fields, Remark("note", "shared_verdict", _what_is_shared(audit, plan), audit.id))
        if audit.stopped_early:
            text = f"any update after the first {audit.updates}. To check more, raise audit_steps."
            fields = _with(fields, Remark("unjudged", "later_updates", text))
    for name, text in record["notes"].items():
        fields = _with(fields, Remark("note", name, text, about=text)) if text else fields
    return fields


def saying_if_stopped(fields: Json) -> Json:
    """A script's metrics are not its final ones if `steps` cut it short."""
    if not (fields.get("stopped_early") and fields["metrics"]):
        return fields
    text = (
        f"The script was stopped after {counted(fields['updates'], 'update')}, so its metrics are not its final ones."
    )
    return _with(fields, Remark("note", "stopped", f"{text} steps=all runs it to its end."))


def _what_is_shared(audit: CellResult, plan: Plan) -> str:
    count = sum(plan.entries[cell].audit == audit.id for cell in plan.asked)
    layout = audit.label.removeprefix("audit").strip()
    whose = "This cell has" if count == 1 else f"{count} cells{f' with {layout}' * bool(layout and plan.varying)} share"
    own = " ".join(f"{key}={show(audit.keys[key])}" for key in OF_A_TRAINING if key in audit.keys)
    return f"{whose} the verdict of one audit{f', made at {own}' * bool(own)}."


def _inconclusive(id: str, text: str) -> Json:
    return _with({"verdict": "inconclusive", "reason": text}, Remark("doubt", id, text))


def _with(fields: Json, remark: Remark) -> Json:
    texts = "notes" if remark.kind == "note" else "unjudged"
    if remark.text in fields.get(texts, ()):
        return fields
    return fields | {
        texts: [remark.text, *fields.get(texts, ())],
        "remarks": [vars(remark), *fields.get("remarks", ())],
    }
