"""From what a script's ranks have written to its cell's history and record.

This runs in the supervisor once the ranks have ended, because sweepgrad adds no collective to a script.
"""

import statistics
from collections.abc import Sequence

from sweepgrad.diagnosis.evidence import optimizers, printed, samples
from sweepgrad.diagnosis.evidence.update import Update
from sweepgrad.folder.files import Json, delete, read_json
from sweepgrad.folder.history import write as write_history
from sweepgrad.folder.plan import Entry
from sweepgrad.folder.readings import LiveHistory, Readings
from sweepgrad.folder.round import SIDE_BY_SIDE
from sweepgrad.folder.store import CellFolder
from sweepgrad.ledger import Ledger, Row, Seen
from sweepgrad.spec.cell import Cell

NOT_UPLOADED = "The files and artifacts that the script gave to wandb were not uploaded. They are where it wrote them."
WARM_UP = 2  # updates that are not timed
STRETCHES = 5  # that a plain run's updates are cut into, each with a speed of its own


def finish(folder: CellFolder, entry: Entry, reports: dict[int, Json], provenance: Json) -> None:
    ledger = folder.read_ledger(entry.settings.world_size)
    assert ledger is not None
    ledger = optimizers.first(ledger)
    rows = _rows(ledger)
    by_step = {row["step"]: row for row in rows}
    readings = Readings(folder, 0, entry.settings.world_size)
    more = list(readings.rows(last=True))
    for name in printed.names(ledger):
        if name.lower() not in map(str.lower, readings.logged):
            readings.printed[name.lower()] = None
            numbers = printed.by_step(ledger, name).items()
            more += [{"step": step, f"eval/{name.lower()}": some[-1].value} for step, some in numbers]
    for row in more:  # Ranks that did not all step have no row.
        if row["step"] == 0 or row["step"] in by_step:
            by_step.setdefault(row["step"], {"step": 0, "examples_seen": 0}).update(row)
    write_history(folder.history_file, sorted(by_step.values(), key=lambda row: row["step"]))

    speeds = [row["samples_per_second"] for row in rows[WARM_UP:] or rows if row["step_seconds"]]
    record = _record(folder, rows, reports, provenance, "the script ran under the recorder")
    record |= _metrics(sorted(more, key=lambda row: row["step"]), [readings])
    folder.finish(
        record
        | {
            "resolved": {fact.name: fact.value for fact in ledger.facts(Seen.DEVICE)},
            "updates": rows[-1]["step"] if rows else 0,
            "samples_per_second": statistics.median(speeds) if speeds else None,
            "speed_error": None,
            "syncs_per_step": statistics.fmean(row["syncs"] for row in rows) if rows else None,
            "clipped_steps": sum(row["clipped"] for row in rows),
            "skipped_steps": sum(row["skipped"] for row in rows),
        }
    )
    if not entry.brief:  # A cell may take a look's over.
        delete(folder.readings)


def finish_a_plain_run(
    folder: CellFolder, cell: Cell, live: LiveHistory, reports: dict[int, Json], provenance: Json
) -> None:
    history, first = list(folder.history()), reports[0]
    rows = [row for row in history if {"loss", "lr", "effective_batch"} & row.keys()]
    record = _record(folder, rows, reports, provenance, first["stand_in"] and "a stand-in took the place of GPUs")
    resolved = {"device": first["device"], "effective_batch": record["effective_batch"]}
    if not cell.own_placeholders and record["effective_batch"]:
        window, replicas = live.tries[-1].backwards, live.tries[-1].replicas
        resolved |= {"accum_steps": window, "micro_batch": record["effective_batch"] // (window * replicas)}
        resolved["amp"] = first["precision"] if first["precision"] in ("bf16", "fp16") else None
    held_back = read_json(folder.held_back_file) or {}
    folder.finish(
        record
        | _metrics(history, live.tries)
        | _speed(rows)
        | {
            "resolved": {name: value for name, value in resolved.items() if value},
            "updates": first["updates"],
            "examples_seen": history[-1]["examples_seen"] if history else 0,
            "notes": {
                "stand_in": first["stand_in"],
                "held_back": " ".join(held_back.get("texts", ())),
                "uploads": NOT_UPLOADED * any(report["uploads"] for report in reports.values()),
            },
        }
    )
    delete(folder.readings)


def _record(
    folder: CellFolder, rows: list[Json], reports: dict[int, Json], provenance: Json, slowed: str | None
) -> Json:
    """What every script's has. `rows` are those of updates, and `slowed` says what made them slower."""
    shared = next((report["shared"] for report in reports.values() if report["shared"]), None)
    caveats = [shared or slowed, SIDE_BY_SIDE if folder.crowded_file.exists() else None]
    batches = [row["effective_batch"] for row in rows if "effective_batch" in row]
    return {
        **reports[0]["ran_on"],
        "provenance": provenance,
        "traced": True,  # so inputs.json lists all that it read
        "stopped_early": reports[0]["stopped_early"],
        "effective_batch": samples.typical(batches) if batches else 0,
        "examples_seen": rows[-1]["examples_seen"] if rows else 0,
        "loss": rows[-1].get("loss") if rows else None,
        "timing_caveat": "; ".join(filter(None, caveats)) or None,
        "ranks_shared": shared,
        "peak_memory_bytes": max(report["memory"] for report in reports.values()),
    }


def _metrics(rows: list[Json], tries: Sequence[Readings]) -> Json:
    """The last value of each name."""
    last = {name: value for row in rows for name, value in row.items()}
    logged = [name for name in dict.fromkeys(name for one in tries for name in one.logged) if name in last]
    watched = {name: last[f"eval/{name}"] for one in tries for name in one.printed if f"eval/{name}" in last}
    return {"metrics": watched | {name: last[name] for name in logged}, "logged": logged}


def _speed(rows: list[Json]) -> Json:
    """The median of some stretches, since compiling or an evaluation may fall into any one."""
    timed = [row for row in rows[WARM_UP:] or rows if row.get("samples_per_second")]
    count = min(STRETCHES, len(timed))
    stretches = [timed[len(timed) * part // count : len(timed) * (part + 1) // count] for part in range(count)]
    speeds = [
        sum(row["effective_batch"] for row in some) / sum(row["step_seconds"] for row in some) for some in stretches
    ]
    if not speeds:
        return {}
    speed = statistics.median(speeds)
    return {"samples_per_second": speed, "speed_error": statistics.pstdev(speeds) / speed / count**0.5}


def keep_the_updates_made(folder: CellFolder, ranks: int) -> None:
    """The history of a script that failed: the updates that every rank wrote, which may lack the last."""
    ledger = folder.read_ledger(ranks)
    if history := _rows(optimizers.first(ledger)) if ledger else []:
        write_history(folder.history_file, history)
    else:
        folder.history_file.unlink(missing_ok=True)  # that of an earlier try


def _rows(ledger: Ledger) -> list[Json]:
    rows, seen = [], 0
    for update in map(Update, ledger.across(Row)):
        seen += samples.examples(update)
        rows.append({"step": update.step, "examples_seen": seen} | _row(update))
    return rows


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
