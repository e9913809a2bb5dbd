"""From a grid of cells to a plan: name each by its content, add the references, refuse what cannot run."""

import hashlib
import importlib.metadata
import json
import shlex
import uuid
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from sweepgrad.driver import plain_runs
from sweepgrad.errors import BadInput
from sweepgrad.folder.files import Json
from sweepgrad.folder.plan import Entry, Plan
from sweepgrad.folder.store import Store
from sweepgrad.spec import reach, source, values
from sweepgrad.spec.cell import ARGUMENTS, INFERRED, KEYS, OF_A_COMMAND, Cell
from sweepgrad.spec.keys import SAME, overrides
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
ID_LENGTH = 12  # hex digits. Existing folders hold ids of this length.
NO_WANDB = {"mode": "disabled", "project": None, "entity": None}


def make_plan(request: Request, store: Store, wandb: Json) -> Plan:
    """Writes nothing."""
    earlier = store.plan() if store.plan_file.exists() else None
    versions = [VERSION, importlib.metadata.version("torch")]
    entries: dict[str, Entry] = {}
    fingerprints: dict[tuple[str | None, ...], str] = {}
    fewest_workers = min(cell.num_workers for cell in request.cells)

    def enter(cell: Cell, trusted: bool = False) -> str:
        """A `trusted` cell is its own reference."""
        import_path = list(request.import_path) if cell.task else []
        named = source.targets(cell.task_args) if cell.task else (w for w in cell.command() if not w[:1].isdigit())
        code = (cell.task, cell.rewrite, cell.workdir, *named)
        if code not in fingerprints:
            fingerprints[code] = source.fingerprint(cell, import_path)
        other = (
            enter(_as_the_other(cell, request), True) if cell.against and not (request.brief or cell.is_plain) else None
        )
        name = _cell_id(cell, fingerprints[code] + (other or "trusted" * trusted), versions)
        if name not in entries:
            reference, skip = None if trusted else cell.reference(), cell.impossible()
            if reference and cell.task:
                reference = replace(reference, num_workers=fewest_workers)  # They change no number of a task's.
            if request.options.reference == "none":
                reference = None
            reference_name = name if reference == cell else enter(reference) if reference else None
            reference_name = name if trusted else other or reference_name
            command = _command(cell, request)
            why = skip.text if skip else None
            entries[name] = Entry(
                cell, fingerprints[code], reference_name, why, command, import_path, request.brief, trusted
            )
        return name

    cells, varying = request.cells, _varying(request.cells)
    if problems := reach.problems(cells, spared={*INFERRED} - request.given):  # Those were read, and not asked for.
        raise BadInput("\n".join(problems))
    for cell in {(cell.task, *cell.task_args): cell for cell in cells if cell.task and cell.task_args}.values():
        source.check_arguments(cell, request.import_path)
    names = [enter(cell) for cell in cells]
    for name, audit in zip(names, plain_runs.audits(request, earlier), strict=True):
        if audit and not entries[name].skipped:
            entries[name] = replace(entries[name], audit=enter(audit))
    return Plan(
        name=earlier.name if earlier else store.path.name,
        nonce=earlier.nonce if earlier else uuid.uuid4().hex[:8],
        command=request.command,
        cells=names,
        varying=_naming(request, varying),
        groups=_options(names, request.groups, entries),
        entries=(earlier.entries if earlier else {}) | entries,
        wandb=wandb,
        environment=_environment(earlier.variables if earlier else {}, request.environment),
        best_by=request.options.best_by,
        baseline=request.options.baseline,
        question=request.options.question,
        see_also=request.options.see_also,
        is_audit=request.is_audit,
        grows=request.grows and not request.has_grown,
    )


def _as_the_other(cell: Cell, request: Request) -> Cell:
    """The command that this cell is held against. It shares the cell's other keys, such as a seed or `steps`."""
    if request.options.reference == "none":
        raise BadInput("reference=none leaves out the command that against= names. Remove one of the two.")
    read = request.others[str(cell.against)]
    own = {key: getattr(read, key) for key in OF_A_COMMAND}
    return replace(cell, **own, against=None, resume_with=None, micro_batch=None)


def _environment(earlier: dict[str, str], new: dict[str, str]) -> dict[str, str]:
    """A variable's former value stays a secret, since the cells that ran with it stay in the folder."""
    former = {f"{name}_{len(earlier)}": value for name, value in earlier.items() if new.get(name, value) != value}
    return earlier | new | former


def _cell_id(cell: Cell, fingerprint: str, versions: list[str]) -> str:
    keys = {key: value for key, value in vars(cell).items() if key in ALWAYS_IN_THE_ID or value != KEYS[key].default}
    return hashlib.sha256(json.dumps([keys, fingerprint, versions], sort_keys=True).encode()).hexdigest()[:ID_LENGTH]


def _command(cell: Cell, request: Request) -> str:
    """Runs this cell alone. Its `script_args` are in its script by now."""
    lines = [line for line in overrides(cell) if line != "task=null" and not line.startswith("+script_args.")]
    if request.options.reference == "none":
        lines.append("reference=none")
    lines += [*overrides(request.options.wandb, "wandb."), *launcher_overrides(request.launcher)]
    return shlex.join(["python", "-m", "sweepgrad", *lines])


def _varying(cells: Sequence[Cell]) -> list[str]:
    """A nested argument varies under its own name, as task_args.model.depth."""
    leaves = [
        values.leaves(cell.task_args, "task_args.") | values.leaves(cell.script_args, "script_args.") for cell in cells
    ]
    arguments = list(dict.fromkeys(name for some in leaves for name in some))
    for name in list(arguments):  # It may be a dict in some cells, and no dict in others.
        if inner := [other for other in arguments if other.startswith(f"{name}.")]:
            is_only_unset = all(some.get(name) in (None, {}) for some in leaves)
            arguments = [other for other in arguments if other not in ([name] if is_only_unset else inner)]
    keys = [*(key for key in KEYS if key not in ARGUMENTS), *arguments]
    return [key for key in keys if any(cell.value(key) != cells[0].value(key) for cell in cells)]


def _naming(request: Request, varying: list[str]) -> list[str]:
    """The groups that vary, and the keys that do not merely follow from them. A layout and a seed are always named.

    In a search, all that is drawn is named from the start, though the first cells may have drawn the same.
    """
    if any(key.startswith("script_args.") for key in varying):  # Each value is written into the command.
        varying = [key for key in varying if key in request.swept or key not in (*OF_A_COMMAND, "stand_in")]
    options = {group: {repr(own[group]) for own in request.groups} for group in (request.groups or [{}])[0]}
    groups = [group for group, chosen in options.items() if len(chosen) > 1 or request.grows]
    if request.grows:
        drawn = [key for key in request.swept if key in KEYS or any(c.value(key) is not None for c in request.cells)]
        varying = list(dict.fromkeys([*drawn, *varying]))
    if not groups:
        return varying
    alike: dict[str, list[Cell]] = {}
    for cell, own in zip(request.cells, request.groups, strict=False):
        alike.setdefault(repr(own), []).append(cell)

    def is_named(key: str) -> bool:
        is_swept = any(f"{key}.".startswith(f"{swept}.") for swept in request.swept)
        if is_swept or key == "seed" or (key in KEYS and KEYS[key].reference is not SAME):
            return True
        return any(cell.value(key) != some[0].value(key) for some in alike.values() for cell in some)

    return [*groups, *(key for key in varying if key not in groups and is_named(key))]


def _options(names: list[str], groups: Sequence[Json], entries: dict[str, Entry]) -> dict[str, Json]:
    """Options that make the same cell are joined by |. An added reference has those that all its cells share."""
    own: dict[str, list[Json]] = {}
    served: dict[str, list[Json]] = {}
    for name, chosen in zip(names, groups, strict=False):
        if chosen:
            own.setdefault(name, []).append(chosen)
            served.setdefault(entries[name].reference or name, []).append(chosen)

    def joined(some: list[Json], group: str, is_added: bool) -> Any:
        options = list(dict.fromkeys(show(chosen[group]) for chosen in some))
        return some[0][group] if len(options) == 1 else None if is_added else "|".join(options)

    return {
        name: {group: joined(some, group, name not in own) for group in some[0]}
        for name, some in (served | own).items()
    }
