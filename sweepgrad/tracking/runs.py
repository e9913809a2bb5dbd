"""One cell as one W&B run, through the SDK."""

import json
import re
import shutil
import time
from concurrent import futures
from dataclasses import replace
from pathlib import Path
from typing import Any

import wandb

from sweepgrad.analysis.reader import Reader
from sweepgrad.folder import provenance
from sweepgrad.folder.files import Json, tail
from sweepgrad.folder.history import History
from sweepgrad.folder.plan import Plan
from sweepgrad.folder.store import Store
from sweepgrad.results import CellResult
from sweepgrad.tracking import content, state
from sweepgrad.tracking.state import Destination
from sweepgrad.tracking.watchdog import Watchdog

POLL_S = 0.2
KILLED = 255  # the exit code that W&B shows as killed, not failed
SLOWEST_BYTES_PER_S = 50_000  # A history that is already long gets more time to upload.
# The SDK's finish() succeeds even when the server refused the data. Only its log tells.
LOST = ("filestream: fatal error", "runupserter:")
OF_ONE_RANK = re.compile(r"(rank_grad_norm|machine/\w+)/\d+")
DELETED = "previously created and deleted"
LOG_LINES = 100  # at the end of the SDK's log, in which that is looked for
# None of these is needed for a right run. The SDK refuses a name that it does not know, and may drop an `x_` one.
QUIET: dict[str, Any] = {
    "silent": True,
    "console": "off",
    "save_code": False,
    "disable_code": True,
    "disable_git": True,
    "label_disable": True,
    "sagemaker_disable": True,
    "symlink": False,
    "use_dot_wandb": False,
    "x_disable_stats": True,
    "x_disable_meta": True,
    "x_disable_machine_info": True,
    "x_save_requirements": False,
}


class NotDelivered(Exception):
    pass


class Deleted(Exception):
    """The run was deleted in W&B, which never takes its id again."""


def set_up(destination: Destination) -> None:
    """Starts wandb-core with everything off that describes this process and not the cell."""
    known = {name: value for name, value in QUIET.items() if name in wandb.Settings.model_fields}
    wandb.setup(wandb.Settings(mode="online" if destination.server else "offline", **known))


def publish(store: Store, plan: Plan, cell: str, destination: Destination, watchdog: Watchdog) -> None:
    """Follows the cell until it ends, or until it is clear that it will not. Call it with the cell's lock held."""
    history = store.cell(cell).history_file
    finish_s = watchdog.wait_s + (history.stat().st_size / SLOWEST_BYTES_PER_S if history.exists() else 0)
    with watchdog.within():
        run = _open_under_a_free_id(store, plan, cell, destination, Path(watchdog.scratch))
        # A resumed run knows the last step that the server has.
        growing = History(history, run.step if run.resumed else 0)
    folder = Path(run.settings.sync_dir)
    version, logged = _log_rows(run, growing, store, plan, cell, watchdog)
    if version is None:
        with watchdog.within(finish_s):
            run.finish(KILLED)
        return

    result, standing = Reader(store, plan).cell(cell), state.standing(store, cell)
    with watchdog.within(finish_s):
        _finish(run, plan, result, standing)
    if growing.replaced and not destination.server:  # A server's rows cannot be taken back, but these can.
        publish(store, plan, cell, destination, watchdog)
        return
    if destination.server:
        _check_delivery(folder)
        shutil.rmtree(folder, ignore_errors=True)
    _note_names(store, "logged", {name for name in logged if not OF_ONE_RANK.fullmatch(name)})
    _note_names(store, "of_the_script", set(result.logged))
    state.mark(store, cell, destination, version)


def _log_rows(
    run: wandb.Run, growing: History, store: Store, plan: Plan, cell: str, watchdog: Watchdog
) -> tuple[list[str | None] | None, set[str]]:
    """The run's version once the cell has ended, or None if it will not; and the names that were logged."""
    settings = plan.entries[cell].settings
    ranks = settings.world_size if plan.wandb.get("system_metrics") else 0
    system = content.SystemMetrics(store.cell(cell), ranks, growing.next_step)
    logged: set[str] = set()
    while True:
        last = watchdog.draining.is_set()  # Both are read first, so that no row can come after them.
        version = state.run_version(store, plan, cell)
        system.read()
        for row in growing.rows():
            if watchdog.stopping.is_set():
                break
            point = content.point(row, settings.script is not None) | system.until(row["step"])
            logged.update(point)
            with watchdog.within():
                run.log(point, step=row["step"], commit=True)
        if watchdog.stopping.is_set():
            return None, logged
        if version or last:
            return version, logged
        time.sleep(POLL_S)


def _finish(run: wandb.Run, plan: Plan, result: CellResult, standing: Json) -> None:
    config = content.config(plan, result, standing)
    if changed := {name: value for name, value in config.items() if run.config.get(name, ...) != value}:
        run.config.update(changed, allow_val_change=True)
    earlier = run.summary.keys() if run.resumed else []
    outdated = dict.fromkeys(name for name in earlier if name.startswith(content.MAY_VANISH))
    run.summary.update(outdated | content.summary(result, standing))
    run.finish(int(result.verdict == "failed"))


def _note_names(store: Store, kind: str, names: set[str]) -> None:
    """The view draws a panel for each."""
    if not names <= set(state.notes(store).get(kind, [])):
        with state.editing_notes(store) as notes:
            notes[kind] = sorted(names.union(notes.get(kind, [])))


def _open_under_a_free_id(store: Store, plan: Plan, cell: str, destination: Destination, scratch: Path) -> wandb.Run:
    while True:
        try:
            return _open(store, plan, cell, destination, scratch)
        except Deleted:
            state.take_a_new_id(store, cell, destination)


def _open(store: Store, plan: Plan, cell: str, destination: Destination, scratch: Path) -> wandb.Run:
    name = state.run_id(store, plan, cell, destination)
    if not destination.server:
        # An offline run cannot be resumed, so it is written again from its first row.
        if state.published(store, cell).get(destination.key):
            state.mark(store, cell, destination, None)
        for earlier in store.wandb.glob(f"offline-run-*-{plan.nonce}-{cell}*"):
            shutil.rmtree(earlier)
    running, result = provenance.of_running(store, cell), Reader(store, plan).cell(cell)
    origin = result.provenance or (None if result.verdict else running and plan.secrets.hide(running)) or {}
    config = content.config(plan, replace(result, provenance=origin), state.standing(store, cell))
    opening = futures.ThreadPoolExecutor(1).submit(
        wandb.init,
        dir=scratch if destination.server else store.path,
        project=destination.project,
        entity=destination.entity,
        id=name,
        name=plan.label(cell),
        **state.labels(plan),
        job_type="reference" if config["is_reference"] else "cell",
        config=config,
        resume="allow" if destination.server else None,
        reinit="create_new",
        # Left alone, the SDK would name the host that publishes.
        settings=wandb.Settings(
            host=origin.get("host", ""), git_commit=origin.get("git_commit"), git_remote_url=origin.get("git_remote")
        ),
    )
    while not futures.wait([opening], POLL_S).done:  # Where a server says so with a 409, the SDK retries for 90 s.
        if any(DELETED in tail(log, LOG_LINES) for log in scratch.glob(f"wandb/run-*-{name}/logs/debug-internal.log")):
            raise Deleted
    if DELETED in str(opening.exception()):
        raise Deleted
    return opening.result()


def _check_delivery(folder: Path) -> None:
    with open(folder / "logs" / "debug-internal.log", errors="replace") as log:
        for line in log:
            if '"level":"ERROR' in line and any(words in line for words in LOST):
                entry = json.loads(line)
                raise NotDelivered(f"{entry['msg']} {entry.get('error', '')}")
