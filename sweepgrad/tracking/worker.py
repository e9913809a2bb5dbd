"""The process that talks to W&B: `python -m sweepgrad.tracking.worker ORDERS [CELL ...]`.

The cells are those that its job is about to run. It follows them, then publishes whatever else is due.
"""

import contextlib
import gc
import json
import os
import socket
import sys
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from sweepgrad.folder.plan import Plan
from sweepgrad.folder.store import Store
from sweepgrad.spec import machine
from sweepgrad.tracking import account, standings, state
from sweepgrad.tracking.process import WorkerOrders
from sweepgrad.tracking.state import Destination
from sweepgrad.tracking.watchdog import Watchdog, brief

UPLOADS = 8  # at a time: opening and finishing a run is mostly waiting for the server
NICENESS = 10
REVISIT_S = 10.0
LOCK_POLL_S = 0.1
CPU_SHARE = 0.01  # of one core, that looking at the cells may take from the ranks that are being timed
# Seconds between looks at the cells, and before a running one is followed. Offline, nobody watches the rows arrive.
ONLINE, OFFLINE = (0.2, 0.0), (1.0, 3.0)


class Worker:
    def __init__(self, orders: WorkerOrders, watchdog: Watchdog) -> None:
        self.orders, self.watchdog, self.destination = orders, watchdog, orders.destination
        self.store = Store(orders.folder)
        self.plan = self.store.plan()
        self.entity = ""

    def run(self, cells: list[str]) -> bool:
        """Whether the view, if one was wanted, is saved. A run that does not arrive ends the process."""
        cells = [cell for cell in cells if cell not in self.plan.audits]
        self._connect()
        if self.orders.purpose == "log in":
            return True
        if self.orders.purpose == "view":
            return self._save_view()
        standings.refresh(self.store)
        with self._pool() as pool, ThreadPoolExecutor(UPLOADS) as live:
            self._follow(cells, pool, live)
        self.plan = self.store.plan()  # A later driver may have widened the grid.
        if cells and not self.watchdog.stopping.is_set():
            standings.refresh(self.store)
        due = [cell for cell in self.plan.all_cells if state.due(self.store, self.plan, cell, self.destination)]
        self.watchdog.allow_for(sum(bool(state.published(self.store, cell)) for cell in due))
        with self._pool() as pool:
            for cell in dict.fromkeys(cells + self.plan.all_cells):
                pool.submit(self._publish, self.plan, cell)
        return self._save_view(again=self.orders.purpose == "sync")

    def _connect(self) -> None:
        gc.disable()
        import wandb

        from sweepgrad.tracking import runs

        gc.freeze()
        gc.enable()
        if self.orders.purpose == "job":
            os.nice(NICENESS - min(NICENESS, os.nice(0)))  # Threads and wandb-core inherit it.
            machine.take_turns()
        if self.destination.server and not account.has_key():
            self.watchdog.give_up(account.NO_KEY)
        runs.set_up(self.destination)
        if not self.destination.server:
            return
        # By host, since compute nodes often lack the way out that a login node has.
        host = socket.gethostname()
        if self.orders.purpose in ("job", "conclude") and host in state.notes(self.store).get("reached_from", ()):
            self.watchdog.be_patient()
        with self.watchdog.within():
            api = wandb.Api(timeout=int(self.watchdog.wait_s) + 2)  # Its own timeout would blame wandb-core.
            own = api.default_entity
        self.entity = self.destination.entity or api.settings["entity"] or own or ""
        self.watchdog.be_patient()
        with state.editing_notes(self.store) as notes:
            notes["reached_from"] = sorted({host, *notes.get("reached_from", ())})

    def _pool(self) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(UPLOADS if self.destination.server else 1)

    def _follow(self, cells: list[str], pool: ThreadPoolExecutor, live: ThreadPoolExecutor) -> None:
        """A run in `live` keeps its thread until its cell ends. A local job runs several cells, in no fixed order."""
        unjudged: list[str] = []  # They ended before their reference.
        folders = zip(cells, map(self.store.cell, cells), strict=True)
        unended = {cell: (folder.record_file, folder.history_file) for cell, folder in folders}
        before = {cell: _changed_at(history) for cell, (_, history) in unended.items()}  # in an earlier try
        opened: set[str] = set()
        running_since: dict[str, float] = {}
        look_s, follow_after_s = ONLINE if self.destination.server else OFFLINE
        revisited = time.monotonic()
        while unended and not (self.watchdog.draining.is_set() or self.watchdog.stopping.is_set()):
            began = time.thread_time()
            for cell, (record, history) in list(unended.items()):
                is_first = cell == next(iter(unended))  # Only a closer look gets past the caches of NFS.
                if (is_first or record.exists()) and (version := state.run_version(self.store, self.plan, cell)):
                    del unended[cell]
                    if cell not in opened:
                        pool.submit(self._publish, self.plan, cell)
                    if state.lacks_a_reference(version) and self.plan.entries[cell].judged_by:
                        unjudged.append(cell)
                    continue
                changed = cell not in opened and _changed_at(history)
                runs, now = changed and (is_first or changed != before[cell]), time.monotonic()
                if runs and now - running_since.setdefault(cell, now) >= follow_after_s:
                    live.submit(self._publish, self.plan, cell, live=True)
                    opened.add(cell)
            if time.monotonic() - revisited > REVISIT_S:
                unjudged, revisited = self._revisit(unjudged, pool), time.monotonic()
            if unended:
                self.watchdog.draining.wait(max(look_s, (time.thread_time() - began) / CPU_SHARE))

    def _revisit(self, cells: list[str], pool: ThreadPoolExecutor) -> list[str]:
        """Returns those that must still wait."""
        waiting = [cell for cell in cells if not self.store.cell(self.plan.entries[cell].judged_by or cell).record()]
        for cell in set(cells).difference(waiting):
            pool.submit(self._publish, self.plan, cell)
        pool.submit(self._save_view)  # By now the names of the task's metrics may be known.
        return waiting

    def _publish(self, plan: Plan, cell: str, live: bool = False) -> None:
        from sweepgrad.tracking import runs

        def wanted() -> bool:
            running = live and state.run_version(self.store, plan, cell) is None
            return not self.watchdog.stopping.is_set() and (
                running or state.due(self.store, plan, cell, self.destination)
            )

        try:
            # Another job may be sending a version without the verdict, so its lock is waited for, not skipped.
            while wanted():
                with self.store.lock(f"wandb-{cell}", wait=False) as taken:
                    if taken and wanted():
                        return runs.publish(self.store, plan, cell, self.destination, self.watchdog)
                time.sleep(LOCK_POLL_S)
        except Exception as error:
            _fail(self.watchdog, error)

    def _save_view(self, again: bool = False) -> bool:
        if not self.destination.server or self.watchdog.stopping.is_set():
            return not self.watchdog.stopping.is_set()
        from sweepgrad.tracking import view

        with self.store.lock("wandb-view"):
            plan, problem = self.store.plan(), None
            try:
                if again or state.view_is_due(self.store, plan, self.destination):
                    with self.watchdog.within():
                        view.save(self.store, plan, self.destination, self.entity)
            except Exception as error:  # A server that refuses the view may still take the runs.
                problem = brief(str(error) or repr(error))
            with state.editing_notes(self.store) as notes:
                notes["view_error"] = problem
        return problem is None


def _changed_at(path: Path) -> int | None:
    with contextlib.suppress(OSError):
        return path.stat().st_mtime_ns
    return None


def _fail(watchdog: Watchdog, error: Exception) -> None:
    try:
        print(account.without_key(traceback.format_exc()), file=sys.stderr)
    finally:
        watchdog.try_again(str(error) or repr(error))


def main() -> None:
    fields, cells = json.loads(sys.argv[1]), sys.argv[2:]
    orders = WorkerOrders(**fields | {"destination": Destination(**fields["destination"])})
    if not orders.destination.server:
        os.environ.pop("WANDB_API_KEY", None)  # Offline runs lie in the sweep's folder.
    watchdog = Watchdog(orders, cells)
    try:
        watchdog.leave(int(not Worker(orders, watchdog).run(cells)))
    except Exception as error:
        _fail(watchdog, error)


if __name__ == "__main__":
    main()
