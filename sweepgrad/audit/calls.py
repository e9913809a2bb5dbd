"""Have a script's collectives noted, each with the updates and batches that came before it."""

import contextlib
from collections.abc import Iterator

from sweepgrad import ledger
from sweepgrad.audit.observers.loaders import Loaders, Pass
from sweepgrad.audit.replay.shortening import Shortening
from sweepgrad.audit.watcher import Watcher
from sweepgrad.folder.files import read_lines
from sweepgrad.folder.store import CellFolder
from sweepgrad.ledger import Epoch, Replay
from sweepgrad.ledger.collectives import Leaving
from sweepgrad.measure.collectives import CallLog, Progress


@contextlib.contextmanager
def noted(watcher: Watcher, world_size: int) -> Iterator[None]:
    def progress() -> Progress:
        current = _current_pass(watcher.loaders)
        taken, batches = (current.fetched, current.epoch.batches) if current else (0, None)
        return Progress(watcher.recorder.step, taken, batches, watcher.stopped)

    if world_size == 1:
        yield
        return
    log, otherwise = CallLog(watcher.heartbeat.round, watcher.heartbeat.rank, progress), Leaving.FAILED
    try:
        yield
        otherwise = Leaving.STOPPED  # It has given up, or its error was not the script's fault.
    finally:
        log.end(Leaving.ENDED if watcher.ended else otherwise)


def _current_pass(loaders: Loaders) -> Pass | None:
    """The latest of the training loop. `training` becomes that only once a backward has used one of its batches."""
    training = loaders.training
    if training is None:
        return None
    return next((later for later in list(loaders.passes)[::-1] if later.epoch.site == training.epoch.site), training)


def run_to_the_far_end(watcher: Watcher, order: Replay, folder: CellFolder) -> None:
    def stop() -> None:
        watcher.steps = 0

    def write(entry: object) -> None:
        """At once, since the run may never end."""
        print(ledger.encode(entry), file=watcher.file, flush=True)

    lines = read_lines(folder.ledger(watcher.heartbeat.rank)) if order.skipped_updates else ()
    epochs: list[Epoch] = [ledger.decode(line) for line in lines if line.startswith('{"$":"Epoch"')]
    Shortening(order, epochs[-1] if epochs else None, watcher.loaders, stop, write)
