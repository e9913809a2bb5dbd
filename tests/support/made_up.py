"""A sweep's folder with a real plan and made-up records, for tests of what is read from one."""

import json

import sweepgrad
from sweepgrad.config import keywords
from sweepgrad.driver.plan import make_plan
from sweepgrad.folder.files import write_text
from sweepgrad.folder.store import Store


def differs(cause):
    return {"verdict": "differs", "causes": [{"id": cause, "kind": "bug", "evidence": "it is off", "fix": "Mend it."}]}


def sweep(folder, record, **keys):
    """`record(cell)` gives the fields of its record and verdict that matter, or None if it has not finished."""
    request, _ = keywords.read({"dir": folder} | ({} if "script" in keys else {"task": "digits"}) | keys)
    store = Store(folder)
    plan = make_plan(request, store, {"mode": "disabled"})
    store.save_plan(plan)
    for id in plan.runnable:
        entry, cell = plan.entries[id], store.cell(id)
        if (given := record(entry.settings)) is None:
            continue
        rows = given.get("history", ())
        given = {name: value for name, value in given.items() if name != "history"}
        plain = {"stamp": id, "files": {}, "resolved": {}, "metrics": {"loss": 1.0}}
        plain["effective_batch"] = entry.settings.batch
        verdict = {"basis": [id, entry.reference], "verdict": "equivalent", "remarks": []}
        verdict |= {name: given[name] for name in ("verdict", "causes", "remarks") if name in given}
        write_text(cell.record_file, json.dumps(plain | given), durable=False)
        write_text(cell.verdict_file, json.dumps(verdict), durable=False)
        write_text(cell.history_file, "".join(json.dumps(row) + "\n" for row in rows), durable=False)
    return sweepgrad.load(folder)
