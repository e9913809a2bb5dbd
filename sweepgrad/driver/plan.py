"""From a grid of cells to a plan: name each by its content, add the references, refuse what cannot run."""

import hashlib
import importlib.metadata
import json
import shlex
import uuid
from collections.abc import Sequence

from sweepgrad.errors import BadInput
from sweepgrad.folder.files import Json
from sweepgrad.folder.plan import Entry, Plan, setting
from sweepgrad.folder.store import Store
from sweepgrad.spec import source, values
from sweepgrad.spec.cell import READERS, Cell
from sweepgrad.spec.values import show
from sweepgrad.spec.version import VERSION

# Keys that act on a script without a placeholder.
REACH_A_SCRIPT = {"script", "watch", "world_size", "steps", "device"}


def make_plan(cells: Sequence[Cell], defaults: Cell, store: Store, wandb: Json, command: str, placement: str) -> Plan:
    """Writes nothing. `placement` holds the launcher's overrides, for the command that reruns a cell."""
    earlier = store.plan() if store.plan_file.exists() else None
    versions = [VERSION, importlib.metadata.version("torch")]
    entries: dict[str, Entry] = {}
    fingerprints: dict[tuple[str | None, ...], str] = {}

    def enter(cell: Cell) -> str:
        code = (cell.task,) if cell.task else tuple(word for word in cell.command() if not word[:1].isdigit())
        if code not in fingerprints:
            fingerprints[code] = source.fingerprint(cell)
        content = json.dumps([vars(cell), fingerprints[code], versions], sort_keys=True)
        name = hashlib.sha256(content.encode()).hexdigest()[:12]
        if name not in entries:
            reference = cell.reference()
            reference_name = name if reference == cell else enter(reference) if reference else None
            rerun = " ".join(filter(None, ["python -m sweepgrad", shlex.join(_overrides(cell, defaults)), placement]))
            entries[name] = Entry(dict(vars(cell)), fingerprints[code], reference_name, cell.impossible(), rerun)
        return name

    varying = _varying(cells)
    _check_placeholders(cells, varying)
    for cell in {(cell.task, *cell.task_args): cell for cell in cells if cell.task and cell.task_args}.values():
        source.check_arguments(cell)
    names = [enter(cell) for cell in cells]
    return Plan(
        name=earlier.name if earlier else store.path.name,
        nonce=earlier.nonce if earlier else uuid.uuid4().hex[:8],
        command=command,
        cells=names,
        varying=varying,
        entries=(earlier.entries if earlier else {}) | entries,
        wandb=wandb,
    )


def unreachable(cells: Sequence[Cell], defaults: Cell) -> list[str]:
    """Keys that were set for a script, and that it cannot see."""
    keys = (key for cell in cells for key in _out_of_reach(cell) if getattr(cell, key) != getattr(defaults, key))
    return [key for key in dict.fromkeys(keys) if key != "task"]


def _out_of_reach(cell: Cell) -> list[str]:
    if cell.script is None:
        return []
    reached = (
        REACH_A_SCRIPT | cell.placeholders | ({"effective_batch"} if "micro_batch" in cell.placeholders else set())
    )
    return [key for key in READERS if key not in reached]


def _check_placeholders(cells: Sequence[Cell], varying: list[str]) -> None:
    for cell in cells:
        for key in set(_out_of_reach(cell)) & {key.partition(".")[0] for key in varying} - {"task"}:
            swept = ",".join(dict.fromkeys(show(getattr(other, key)) for other in cells))
            placeholder = "micro_batch" if key == "effective_batch" else key
            raise BadInput(
                f"{key}={swept} cannot reach the script, so those cells would all run the same thing. "
                f"Put {{{placeholder}}} into script=, or do not sweep {key}."
            )


def _varying(cells: Sequence[Cell]) -> list[str]:
    arguments = dict.fromkeys(f"task_args.{name}" for cell in cells for name in cell.task_args)
    keys = [*(key for key in READERS if key != "task_args"), *arguments]
    return [key for key in keys if any(setting(vars(cell), key) != setting(vars(cells[0]), key) for cell in cells)]


def _overrides(cell: Cell, defaults: Cell) -> list[str]:
    changed = {key: value for key, value in vars(cell).items() if value != getattr(defaults, key)}
    if cell.script:
        del changed["task"]
    changed |= {f"+task_args.{name}": value for name, value in changed.pop("task_args", {}).items()}
    return [f"{key}={values.as_override(value)}" for key, value in changed.items()]
