"""Bounds everything that the worker does. The SDK cannot be interrupted, so the way out is to leave the process."""

import contextlib
import math
import os
import select
import shutil
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import NoReturn

import psutil

from sweepgrad.folder.store import Store
from sweepgrad.tracking import account, state
from sweepgrad.tracking.process import WorkerOrders

GRACE_S = 1.0  # for closing open runs after a stop
DRAIN_WAITS = 4  # A server that answers, but slowly, gets this many waits in all once the cells have ended.
RUNS_PER_WAIT = 10
PATIENCE = 9  # A server that has answered once gets this many waits for each exchange: the SDK's own 90 s.
OFFLINE_WAIT_S = 300.0  # No server is involved: this only ends a wandb-core that hangs.
POLL_S = 0.05
REAP_S = 0.5  # for killed processes to go
LONGEST_REASON = 200  # characters of an error, which is told within one line


class Watchdog:
    def __init__(self, orders: WorkerOrders, cells: list[str]) -> None:
        self.orders, self.cells = orders, cells
        self.wait_s = orders.wait_s if orders.destination.server else OFFLINE_WAIT_S
        self._answered = False
        self._drain_s = DRAIN_WAITS * orders.wait_s
        self.stopping = threading.Event()
        self.draining = threading.Event()  # No cell will start or go on.
        self.scratch = tempfile.mkdtemp(prefix="sweepgrad-wandb-")
        self._environment = dict(os.environ)  # before the SDK adds the address of its wandb-core
        os.environ["TMPDIR"] = self.scratch  # A wandb-core that is killed leaves its socket behind.
        self._deadlines: dict[object, tuple[float, str]] = {}
        self._leaving = threading.RLock()
        signal.signal(signal.SIGTERM, lambda *_: self.stopping.set())
        signal.signal(signal.SIGUSR2, signal.SIG_IGN)  # Slurm's warning of the time limit is for the supervisor.
        threading.Thread(target=self._watch, daemon=True).start()

    def be_patient(self) -> None:
        """The server is there. A slow answer or a 429, which the SDK retries after 2 to 60 s, is then no outage."""
        self.wait_s, self._answered = PATIENCE * self.orders.wait_s, True

    def allow_for(self, runs: int) -> None:
        """Runs that have to be sent again at the end are no sign of a slow server."""
        self._drain_s += runs * self.orders.wait_s / RUNS_PER_WAIT

    @contextlib.contextmanager
    def within(self, seconds: float | None = None) -> Iterator[None]:
        token, seconds = object(), seconds or self.wait_s
        self._deadlines[token] = (time.monotonic() + seconds, f"no good answer in {seconds:.0f} s")
        try:
            yield
        finally:
            del self._deadlines[token]

    def try_again(self, reason: str) -> NoReturn:
        """In a new process: once a run has failed to open, the SDK holds its id to be in use."""
        with self._leaving:
            if self._answered and self.orders.retries and not self.stopping.is_set():
                self._start_again(replace(self.orders, retries=self.orders.retries - 1))
            self.give_up(reason)

    def give_up(self, reason: str) -> NoReturn:
        """Notes an outage for all of the sweep's workers. This one starts again offline, if it has runs to write."""
        with self._leaving:
            orders, reason = self.orders, brief(reason)
            with contextlib.suppress(OSError):  # A full disk must not end the thread that bounds the waits.
                print(f"{time.ctime()}: gave up on {orders.destination.key}: {reason}", file=sys.stderr)
            if self.stopping.is_set() or not orders.destination.server:
                self.leave(1)
            with contextlib.suppress(OSError), state.editing_notes(Store(orders.folder)) as notes:
                if orders.purpose == "sync":
                    notes["sync_error"] = reason
                elif not notes.get("outage"):
                    notes["outage"] = {"reason": reason}
            if orders.purpose in ("view", "sync", "log in"):
                self.leave(1)
            self._start_again(replace(orders, destination=replace(orders.destination, server=None)))

    def _start_again(self, orders: WorkerOrders) -> NoReturn:
        self._clean_up()
        command = orders.command()
        os.execve(command[0], [*command, *self.cells], self._environment)

    def leave(self, status: int) -> NoReturn:
        """Skips the SDK's exit hooks, which would wait for the server."""
        with self._leaving:
            self._clean_up()
            os._exit(status)

    def _clean_up(self) -> None:
        children = psutil.Process().children(recursive=True)  # wandb-core, which this process started
        for child in children:
            with contextlib.suppress(psutil.Error):
                child.kill()
        psutil.wait_procs(children, timeout=REAP_S)
        shutil.rmtree(self.scratch, ignore_errors=True)

    def _watch(self) -> None:
        draining_since = math.inf
        while not self.stopping.wait(POLL_S):
            if os.getppid() != self.orders.parent:
                self.stopping.set()
            # Never read, so that it is still there for a worker that starts again offline.
            if not self.draining.is_set() and select.select([sys.stdin], [], [], 0)[0]:
                self.draining.set()
                if self.orders.destination.server and self.orders.purpose != "sync":
                    draining_since = time.monotonic()
            if time.monotonic() > draining_since + self._drain_s:
                self.give_up(f"still uploading after {self._drain_s:.0f} s")
            for deadline, reason in list(self._deadlines.values()):
                if time.monotonic() > deadline:
                    self.give_up(reason)
        time.sleep(GRACE_S)
        self.leave(1)


def brief(reason: str) -> str:
    return " ".join(account.without_key(reason).split())[:LONGEST_REASON].rstrip(".")
