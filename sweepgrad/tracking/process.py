"""Start and end the worker, from a supervisor or a driver."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from typing import Literal

from sweepgrad.folder.store import Store
from sweepgrad.spec.environment import current
from sweepgrad.tracking import account, state
from sweepgrad.tracking.state import Destination

WAIT_S = 10.0
LONGEST_WAIT_S = 1e6  # A larger SWEEPGRAD_WANDB_WAIT_S, or an infinite one, is ignored.
EXIT_S = 3  # that a worker gets to end after SIGTERM
# These describe someone else's run or service, and would pull every cell into it.
FOREIGN = ("SERVICE", "MODE", "DISABLED", "RUN_ID", "RESUME", "RESUME_FROM", "FORK_FROM", "SWEEP_ID", "LAUNCH")
IN_THE_PLAN = ("TAGS", "NOTES", "RUN_GROUP")


@dataclass(frozen=True)
class WorkerOrders:
    folder: str
    destination: Destination
    purpose: Literal["view", "job", "conclude", "sync", "log in"]
    parent: int = field(default_factory=os.getpid)
    retries: int = 1  # after an error from a server that had answered before

    def command(self) -> list[str]:
        # -P: a file in the user's folder must not stand in for a module.
        return [sys.executable, "-P", "-m", "sweepgrad.tracking.worker", json.dumps(asdict(self))]

    @property
    def wait_s(self) -> float:
        """How long the first exchange with the server may take. `sync` holds nothing up, so it is more patient."""
        try:
            seconds = float(os.environ["SWEEPGRAD_WANDB_WAIT_S"])
        except (KeyError, ValueError):
            seconds = WAIT_S
        return (seconds if 0 < seconds < LONGEST_WAIT_S else WAIT_S) * (2 if self.purpose == "sync" else 1)


def destination_of(store: Store) -> Destination | None:
    """Where the sweep's runs go now; None if W&B is disabled."""
    wandb = store.plan().wandb
    online = wandb["mode"] == "online" and not state.notes(store).get("outage")
    if wandb["mode"] == "disabled":
        return None
    return Destination(wandb["project"], wandb["entity"], account.server() if online else None)


@contextlib.contextmanager
def publishing(store: Store, cell_ids: Sequence[str], has_a_driver: bool = False) -> Iterator[None]:
    """Publishes these cells while the body runs them. Whatever goes wrong with that stays in the worker's log.

    An offline run cannot be added to, so a search's are left to its driver, which writes each once, at the end.
    """
    with contextlib.ExitStack() as stack:
        worker = None
        try:
            destination = destination_of(store)
            if destination and (destination.server or not (has_a_driver and store.plan().is_a_search)):
                worker = stack.enter_context(_worker(WorkerOrders(str(store.path), destination, "job"), cell_ids))
        except OSError as error:
            print(f"W&B's worker did not start: {error}", file=sys.stderr)
        yield
        if worker:
            _drain(worker)


def carry_out(orders: WorkerOrders) -> bool:
    """Runs a worker to its end. It bounds its own waits."""
    with _worker(orders, []) as worker:
        _end_input(worker)
        return worker.wait() == 0


def log_path(store: Store) -> str:
    return str(store.jobs / "wandb.log")


@contextlib.contextmanager
def _worker(orders: WorkerOrders, cells: Sequence[str]) -> Iterator[subprocess.Popen[bytes]]:
    store = Store(orders.folder)
    store.jobs.mkdir(exist_ok=True)
    left_out = [f"WANDB_{name}" for name in FOREIGN + IN_THE_PLAN]
    environment = {name: value for name, value in current().items() if name not in left_out}
    environment.setdefault("WANDB_ERROR_REPORTING", "false")
    with open(log_path(store), "ab") as log:
        worker = subprocess.Popen(
            [*orders.command(), *cells],
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            bufsize=0,
            env=environment | {"WANDB_SILENT": "true"},
            process_group=0,  # Ctrl-C is for the driver, which ends things in order.
        )
    try:
        yield worker
    finally:
        worker.terminate()
        try:
            worker.wait(EXIT_S)
        except subprocess.TimeoutExpired:
            worker.kill()  # wandb-core watches its parent, and follows.
            worker.wait()
        _end_input(worker)


def _end_input(worker: subprocess.Popen[bytes]) -> None:
    """No more is coming. Closing alone would not say so while a forked rank still holds the pipe."""
    assert worker.stdin is not None
    if not worker.stdin.closed:
        with contextlib.suppress(OSError), worker.stdin:
            worker.stdin.write(b".")


def _drain(worker: subprocess.Popen[bytes]) -> None:
    """Every result is on disk by now, so a SIGTERM only has to cut the upload short."""
    handler = signal.signal(signal.SIGTERM, lambda *_: worker.terminate())
    try:
        _end_input(worker)
        worker.wait()
    finally:
        signal.signal(signal.SIGTERM, handler)
