"""What the driver and the commands ask of W&B, and what they tell the user."""

import shlex
from collections.abc import Callable

from sweepgrad.errors import BadInput
from sweepgrad.folder.plan import Plan
from sweepgrad.folder.store import Store
from sweepgrad.spec.environment import called_as
from sweepgrad.spec.values import counted
from sweepgrad.tracking import account, standings, state
from sweepgrad.tracking.process import WorkerOrders, carry_out, destination_of, log_path
from sweepgrad.tracking.state import Destination


def start(store: Store, plan: Plan) -> list[str]:
    """Saves the view. Each new driver gives a server that was out another chance."""
    try:
        if state.notes(store).get("outage") or state.notes(store).get("reached_from"):
            with state.editing_notes(store) as notes:
                notes.update(outage=None, reached_from=[])
        destination = destination_of(store)
        if destination is None or destination.server is None:
            return []
        if state.view_is_due(store, plan, destination):
            carry_out(WorkerOrders(str(store.path), destination, "view"))
        warning = _warn_once(store)
        return [*warning, f"Publish it later with: {_sync_command(store)}"] if warning else _view_line(store)
    except OSError as error:
        return [f"W&B's view was not saved: {error}."]


def conclude(store: Store, plan: Plan) -> list[str]:
    """Publishes what the jobs left. With nothing left it starts no process and calls no server."""
    try:
        if (destination := destination_of(store)) is None or (plan.grows and not destination.server):
            return []
        standings.refresh(store)
        if _due(store, plan, destination) or (destination.server and state.view_is_due(store, plan, destination)):
            carry_out(WorkerOrders(str(store.path), destination, "conclude"))
        lines = _warn_once(store) + _view_line(store) + _offline_lines(store, plan)
        if lacking := missing(store):
            lines.append(
                f"W&B lacks {counted(lacking, 'run')}: see {log_path(store)}. To try again: {_sync_command(store)}"
            )
        return lines
    except OSError as error:
        return [f"W&B may lack some runs: {error}. To publish them: {_sync_command(store)}"]


def missing(store: Store) -> int:
    """How many cells have ended and have no run."""
    return len(_due(store, store.plan(), destination)) if (destination := destination_of(store)) else 0


def try_server(store: Store) -> str | None:
    """Logs in, and makes no run. Returns what went wrong, if anything."""
    wandb = store.plan().wandb
    if carry_out(
        WorkerOrders(str(store.path), Destination(wandb["project"], wandb["entity"], account.server()), "log in")
    ):
        return None
    return str((state.notes(store).get("outage") or {}).get("reason", "no answer"))


def links(store: Store, plan: Plan) -> list[str]:
    return _warning(store) + _view_line(store) + _offline_lines(store, plan)


def sync(store: Store, project: str | None, entity: str | None, say: Callable[[str], None]) -> int:
    """Publishes from the sweep's own files, so it does not matter whether there are offline runs."""
    plan = store.plan()
    entity = account.entity(entity or plan.wandb["entity"])
    destination = Destination(project or plan.wandb["project"], entity, account.server())
    account.check_names(destination.project, destination.entity)
    if not account.has_key():
        raise BadInput(f"Nothing was sent: {account.NO_KEY}.")
    cells = plan.all_cells
    ended = [cell for cell in cells if state.run_version(store, plan, cell)]
    try:
        standings.refresh(store, even_if_it_grows=True)
        due = _due(store, plan, destination)
        sent = len(ended) - len(due)
        say(f"Sending {counted(len(due), 'run')} and the view to {destination.server}; {sent} sent before.")
        with state.editing_notes(store) as notes:
            notes["sync_error"] = None
        done = carry_out(WorkerOrders(str(store.path), destination, "sync"))
        with state.editing_notes(store) as notes:
            if done and len(ended) == len(cells):
                notes["outage"] = None
    except OSError as error:
        say(f"Nothing can be sent without noting it in the sweep's folder: {error}.")
        return 1
    unsent = [cell for cell in due if state.due(store, plan, cell, destination)]
    if unsent or not done:
        reason = notes.get("sync_error") or notes.get("view_error") or f"see {log_path(store)}"
        lost = counted(len(unsent), "run") if unsent else "The view"
        say(f"{lost} did not arrive ({reason}). Run this again to go on.")
        return 1
    if len(ended) < len(cells):
        say(f"{len(cells) - len(ended)} of {len(cells)} cells have not ended. Run this again when they have.")
    say(*_view_line(store))
    return 0


def _due(store: Store, plan: Plan, destination: Destination) -> list[str]:
    return [cell for cell in plan.all_cells if state.due(store, plan, cell, destination)]


def _warning(store: Store) -> list[str]:
    outage = state.notes(store).get("outage")
    return [f"W&B is unavailable ({outage['reason']}), so this sweep logs offline."] if outage else []


def _warn_once(store: Store) -> list[str]:
    outage = state.notes(store).get("outage")
    if not outage or outage.get("told"):
        return []
    with state.editing_notes(store) as notes:
        notes["outage"] = outage | {"told": True}
    return _warning(store)


def _view_line(store: Store) -> list[str]:
    notes = state.notes(store)
    if notes.get("view"):
        return [f"W&B view: {notes['view']['url']}"]
    return [f"W&B's view was not saved ({notes['view_error']})."] if notes.get("view_error") else []


def _offline_lines(store: Store, plan: Plan) -> list[str]:
    count = sum(state.only_offline(store, plan, cell) for cell in plan.all_cells)
    if not count:
        return []
    return [f"W&B: {counted(count, 'run')} offline in {store.wandb}", f"Publish with: {_sync_command(store)}"]


def _sync_command(store: Store) -> str:
    return f"{called_as()} sync {shlex.quote(str(store.path))}"
