"""From a grid of cells to a plan: name each by its content, add the references, refuse what cannot run."""

import hashlib
import importlib.metadata
import json
import shlex
import uuid
from collections.abc import Sequence
from dataclasses import replace

from sweepgrad.errors import BadInput
from sweepgrad.folder.files import Json
from sweepgrad.folder.plan import Entry, Plan
from sweepgrad.folder.store import Store
from sweepgrad.spec import source
from sweepgrad.spec.cell import KEYS, Cell
from sweepgrad.spec.keys import overrides
from sweepgrad.spec.launchers import launcher_overrides
from sweepgrad.spec.request import Request
from sweepgrad.spec.values import show
from sweepgrad.spec.version import VERSION

# The keys of the first release, which every id holds. Never add to these: any other key enters an id only when it is
# not at its default, so that a new key leaves the cells of existing folders as they are.
ALWAYS_IN_THE_ID = frozenset(
    "task task_args script watch world_size accum_steps amp clip max_norm sync loss_norm metrics effective_batch "  # noqa: SIM905
    "micro_batch steps epochs eval_every seed lr optimizer schedule warmup_steps device probe save_weights".split()
)


def make_plan(request: Request, store: Store, wandb: Json) -> Plan:
    """Writes nothing."""
    earlier = store.plan() if store.plan_file.exists() else None
    versions = [VERSION, importlib.metadata.version("torch")]
    entries: dict[str, Entry] = {}
    fingerprints: dict[tuple[str | None, ...], str] = {}
    fewest_workers = min(cell.num_workers for cell in request.cells)

    def enter(cell: Cell) -> str:
        import_path = list(request.import_path) if cell.task else []
        code = (cell.task,) if cell.task else (cell.rewrite, *(w for w in cell.command() if not w[:1].isdigit()))
        if code not in fingerprints:
            fingerprints[code] = source.fingerprint(cell, import_path)
        name = _cell_id(cell, fingerprints[code], versions)
        if name not in entries:
            reference, skip = cell.reference(), cell.impossible()
            if reference and cell.task and request.options.reference != "none":
                reference = replace(reference, num_workers=fewest_workers)  # They change no number of a task's.
            if reference != cell and request.options.reference == "none":
                reference = None
            reference_name = name if reference == cell else enter(reference) if reference else None
            command = _command(cell, request)
            why = skip.text if skip else None
            entries[name] = Entry(cell, fingerprints[code], reference_name, why, command, import_path, request.brief)
        return name

    cells, varying = request.cells, _varying(request.cells)
    _check_placeholders(cells, varying)
    for cell in {(cell.task, *cell.task_args): cell for cell in cells if cell.task and cell.task_args}.values():
        source.check_arguments(cell, request.import_path)
    names = [enter(cell) for cell in cells]
    return Plan(
        name=earlier.name if earlier else store.path.name,
        nonce=earlier.nonce if earlier else uuid.uuid4().hex[:8],
        command=request.command,
        cells=names,
        varying=varying,
        entries=(earlier.entries if earlier else {}) | entries,
        wandb=wandb,
        environment=_environment(earlier.variables if earlier else {}, request.environment),
        best_by=request.options.best_by,
        baseline=request.options.baseline,
        question=request.options.question,
        see_also=request.options.see_also,
    )


def _environment(earlier: dict[str, str], new: dict[str, str]) -> dict[str, str]:
    """A variable's former value stays a secret, since the cells that ran with it stay in the folder."""
    former = {f"{name}_{len(earlier)}": value for name, value in earlier.items() if new.get(name, value) != value}
    return earlier | new | former


def _cell_id(cell: Cell, fingerprint: str, versions: list[str]) -> str:
    keys = {key: value for key, value in vars(cell).items() if key in ALWAYS_IN_THE_ID or value != KEYS[key].default}
    return hashlib.sha256(json.dumps([keys, fingerprint, versions], sort_keys=True).encode()).hexdigest()[:12]


def _command(cell: Cell, request: Request) -> str:
    """Runs this cell alone."""
    lines = [line for line in overrides(cell) if line != "task=null"]
    if request.options.reference == "none":
        lines.append("reference=none")
    lines += [*overrides(request.options.wandb, "wandb."), *launcher_overrides(request.launcher)]
    return shlex.join(["python", "-m", "sweepgrad", *lines])


def unreachable(cells: Sequence[Cell]) -> list[str]:
    """Keys that were set for a script, and that it cannot see."""
    keys = (key for cell in cells for key in _out_of_reach(cell) if getattr(cell, key) != KEYS[key].default)
    return list(dict.fromkeys(keys))


def _out_of_reach(cell: Cell) -> list[str]:
    if cell.script is None:
        return []
    reached = cell.placeholders | {"task"}
    if "micro_batch" in reached:
        reached.add("effective_batch")
    return [name for name, key in KEYS.items() if key.script != "directly" and name not in reached]


def _check_placeholders(cells: Sequence[Cell], varying: list[str]) -> None:
    swept_keys = {key.partition(".")[0] for key in varying}
    for cell in cells:
        for key in swept_keys.intersection(_out_of_reach(cell)):
            swept = ",".join(dict.fromkeys(show(getattr(other, key)) for other in cells))
            placeholder = "micro_batch" if key == "effective_batch" else key
            fix = "It is for tasks only." if KEYS[key].script == "never" else f"Put {{{placeholder}}} into script=."
            raise BadInput(
                f"{key}={swept} cannot reach the script, so those cells would all run the same thing. "
                f"{fix} Otherwise, do not sweep {key}."
            )


def _varying(cells: Sequence[Cell]) -> list[str]:
    arguments = dict.fromkeys(f"task_args.{name}" for cell in cells for name in cell.task_args)
    keys = [*(key for key in KEYS if key != "task_args"), *arguments]
    return [key for key in keys if any(cell.value(key) != cells[0].value(key) for cell in cells)]
