"""From the ledgers of a script's ranks to its cell's history and record.

This runs in the supervisor once the ranks have ended, because sweepgrad adds no collective to a script.
"""

import statistics

from sweepgrad.diagnosis.evidence import optimizers, samples
from sweepgrad.diagnosis.evidence.update import Update
from sweepgrad.folder.files import Json
from sweepgrad.folder.history import write as write_history
from sweepgrad.folder.plan import Entry
from sweepgrad.folder.round import SIDE_BY_SIDE
from sweepgrad.folder.store import CellFolder, Store
from sweepgrad.ledger import Printed, Row, Seen


def finish(store: Store, cell: str, entry: Entry, reports: dict[int, Json], provenance: Json) -> None:
    folder, ledger = store.cell(cell), store.cell(cell).read_ledger(entry.settings.world_size)
    assert ledger is not None
    ledger = optimizers.first(ledger)
    updates = [Update(rows) for rows in ledger.across(Row)]
    history, seen = [], 0
    for update in updates:
        seen += samples.examples(update)
        history.append({"step": update.step, "examples_seen": seen} | _row(update))
    name = str(entry.settings.watch).lower()
    printed = next(filter(None, (ledger.of(Printed, rank) for rank in range(ledger.world_size))), [])
    if printed and printed[0].step == 0:
        history.insert(0, {"step": 0, "examples_seen": 0})
    by_step = {row["step"]: row for row in history}
    for number in printed:
        by_step.get(number.step, {})[f"eval/{name}"] = number.value
    write_history(folder.history_file, history)

    rows = [row for row in history if row["step"]]
    speeds = [row["samples_per_second"] for row in rows[2:] or rows if row["step_seconds"]]
    shared = next((report["shared"] for report in reports.values() if report["shared"]), None)
    caveats = [shared or "the script ran under the recorder", *([SIDE_BY_SIDE] if folder.crowded_file.exists() else [])]
    folder.finish(
        {
            "resolved": {fact.name: fact.value for fact in ledger.facts(Seen.DEVICE)},
            **reports[0]["ran_on"],
            "provenance": provenance,
            "traced": True,  # so inputs.json lists all that it read
            "effective_batch": samples.typical([row["effective_batch"] for row in rows]) if rows else 0,
            "examples_seen": seen,
            "loss": rows[-1]["loss"] if rows else None,
            "metrics": {name: printed[-1].value} if printed else {},
            "samples_per_second": statistics.median(speeds) if speeds else None,
            "speed_error": None,
            "timing_caveat": "; ".join(caveats),
            "peak_memory_bytes": max(report["memory"] for report in reports.values()),
            "syncs_per_step": statistics.fmean(row["syncs"] for row in rows) if rows else None,
            "clipped_steps": sum(row["clipped"] for row in rows),
            "skipped_steps": sum(row["skipped"] for row in rows),
        }
    )


def keep_the_updates_made(folder: CellFolder, ranks: int) -> None:
    """The history of a script that failed: the updates that every rank wrote, which may lack the last."""
    ledger = folder.read_ledger(ranks)
    history, seen = [], 0
    for update in map(Update, optimizers.first(ledger).across(Row) if ledger else []):
        seen += samples.examples(update)
        history.append({"step": update.step, "examples_seen": seen} | _row(update))
    if history:
        write_history(folder.history_file, history)
    else:
        folder.history_file.unlink(missing_ok=True)  # that of an earlier try


def _row(update: Update) -> Json:
    row, backwards = update.rows[0], [backward for rank in update.backwards for backward in rank]
    first = next((backward.terms[0].key for backward in backwards if backward.terms), None)
    terms = [term for backward in backwards for term in backward.terms if term.key == first and term.count]
    count = sum(term.count for term in terms)
    if count and all({term.key for term in backward.terms} == {first} for backward in backwards):
        loss = sum((term.value or 0.0) * term.count for term in terms) / count
    else:
        loss = sum(backward.loss or 0.0 for backward in backwards) / update.ranks
    clip = next((clip for clip in reversed(row.clips) if clip.how == "norm"), None)
    return {
        "effective_batch": samples.examples(update),
        "tokens": count or None,
        "loss": loss,
        "grad_norm": clip.norm / clip.scale if clip else row.norm,
        "grad_norm_clipped": row.norm,
        "clipped": any(clip.norm > clip.threshold for clip in row.clips),
        "loss_scale": max((backward.scale for backward in backwards), default=1.0),
        "skipped": row.skipped,
        "syncs": row.syncs,
        "lr": max(row.lr, default=None),
        "step_seconds": row.seconds,
        "samples_per_second": samples.examples(update) / row.seconds if row.seconds else None,
    }
