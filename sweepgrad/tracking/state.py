"""What W&B has of a sweep, as kept in wandb.json and in each cell's published.json."""

import contextlib
import json
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass

from sweepgrad.folder.files import Json, read_json, write_json
from sweepgrad.folder.plan import Plan
from sweepgrad.folder.store import Store
from sweepgrad.spec.tracking import LONGEST_GROUP, LONGEST_TAG

OFFLINE = "offline"
MOST_PANELS = 30  # in a section, for what a script logs
LONGEST_NAME = 100  # characters of a sweep's own name, so that with its random id it fits LONGEST_GROUP


@dataclass(frozen=True)
class Destination:
    project: str
    entity: str | None
    server: str | None  # None for offline runs in the sweep's folder

    @property
    def key(self) -> str:
        return f"{self.server}/{self.entity or '~'}/{self.project}" if self.server else OFFLINE


def sweep_name(plan: Plan) -> str:
    """Plain enough for a view's name and its filter, which is parsed as an expression."""
    return f"{re.sub(r'[^A-Za-z0-9_.-]+', '_', plan.name)[:LONGEST_NAME]}-{plan.nonce}"


def labels(plan: Plan) -> Json:
    """The group, tags and notes of the sweep's runs. What stands in for a secret may be longer than it."""
    shown = plan.secrets.hide({name: plan.wandb.get(name) for name in ("group", "tags", "notes")})
    return {
        "group": (shown["group"] or sweep_name(plan))[:LONGEST_GROUP],
        "tags": [tag[:LONGEST_TAG] for tag in shown["tags"] or ()] or None,
        "notes": shown["notes"],
    }


def standing(store: Store, cell: str) -> Json:
    return read_json(store.cell(cell).standing_file) or {}


def run_id(store: Store, plan: Plan, cell: str, destination: Destination) -> str:
    """A server's rows cannot be taken back, so a cell that started over on other data gets a new run."""
    generation = store.cell(cell).generation()
    deleted = notes(store).get("deleted", {}).get(f"{destination.key}/{cell}")
    parts = [plan.nonce, cell]
    if generation:
        parts.append(str(generation))
    if deleted:
        parts.append(f"r{deleted}")
    return "-".join(parts)


def take_a_new_id(store: Store, cell: str, destination: Destination) -> None:
    with editing_notes(store) as kept:
        deleted, run = kept.get("deleted", {}), f"{destination.key}/{cell}"
        kept["deleted"] = deleted | {run: deleted.get(run, 0) + 1}


def notes(store: Store) -> Json:
    return read_json(store.tracking_file) or {}


@contextlib.contextmanager
def editing_notes(store: Store) -> Iterator[Json]:
    with store.lock("wandb"):
        kept = notes(store)
        edited = dict(kept)
        yield edited
        if edited != kept:
            write_json(store.tracking_file, edited, durable=False, indent=1)


def run_version(store: Store, plan: Plan, cell: str) -> list[str | None] | None:
    """A version of the cell's run, made of its name, its result and its reference's. None until it has ended.

    A digest of its labels, its standing and its baseline's result follows, if it has any.
    """
    entry = plan.entries[cell]
    if entry.skipped:
        return [plan.label(cell), None, None, *_digest(store, plan, cell)]
    if (record := store.cell(cell).record()) is None:
        return None
    judges = [] if record.get("error") else [entry.judged_by, entry.audit and plan.entries[entry.audit].reference]
    records = [store.cell(judge).record() for judge in judges if judge]
    reference = records[0] if records and all(records) else None
    return [plan.label(cell), record["stamp"], reference["stamp"] if reference else None, *_digest(store, plan, cell)]


def lacks_a_reference(version: list[str | None]) -> bool:
    """No result of a reference went into this `run_version`."""
    _label, _own, reference, *_ = version
    return reference is None


def _digest(store: Store, plan: Plan, cell: str) -> list[str]:
    own = standing(store, cell)
    baseline = store.cell(own["baseline"]).record() if "baseline" in own else None
    parts = [own, baseline and baseline["stamp"], *(plan.wandb.get(name) for name in ("group", "tags", "notes"))]
    return [f"{zlib.crc32(json.dumps(parts).encode()):08x}"] if any(parts) else []


def published(store: Store, cell: str) -> Json:
    """The version that each destination has."""
    return read_json(store.cell(cell).published_file) or {}


def mark(store: Store, cell: str, destination: Destination, sent: list[str | None] | None) -> None:
    """Call it with the cell's lock held."""
    write_json(store.cell(cell).published_file, published(store, cell) | {destination.key: sent}, durable=False)


def due(store: Store, plan: Plan, cell: str, destination: Destination) -> bool:
    """Whether the cell has ended and the destination lacks it. What a server has needs no offline copy."""
    current, has = run_version(store, plan, cell), published(store, cell)
    return current is not None and current not in ([has.get(destination.key)] if destination.server else has.values())


def only_offline(store: Store, plan: Plan, cell: str) -> bool:
    """Not if a server has that copy, or a later one."""
    has = published(store, cell)
    copy = has.pop(OFFLINE, None)
    return copy is not None and not any(sent in (copy, run_version(store, plan, cell)) for sent in has.values())


def view_basis(store: Store, plan: Plan, destination: Destination) -> Json:
    """All that the view is drawn from. It is saved again only when this changes, so a user's edits mostly survive."""
    kept = notes(store)
    basis = {
        "destination": destination.key,
        "varying": plan.varying,
        "references": [run_id(store, plan, cell, destination) for cell in plan.references],
        "runs": len(plan.all_cells),
        "logged": kept.get("logged", []),
    }
    if names := kept.get("of_the_script"):
        basis["of_the_script"] = names[:MOST_PANELS]
    if search := kept.get("search"):
        runs = {
            part: [run_id(store, plan, cell, destination) for cell in search[part]] for part in ("baselines", "best")
        }
        basis["search"] = search | runs
    return basis | ({"in_a_given_group": True} if plan.wandb.get("group") else {})


def view_is_due(store: Store, plan: Plan, destination: Destination) -> bool:
    return notes(store).get("view", {}).get("basis") != view_basis(store, plan, destination)
