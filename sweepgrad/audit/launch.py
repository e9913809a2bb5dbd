"""One rank of a script's cell: give it torchrun's environment, and run it under the recorder."""

import os
import resource
import sys
from functools import partial

import torch

from sweepgrad.audit import files, rewriting, standin
from sweepgrad.audit.inheritance import Inheritance
from sweepgrad.audit.rendezvous import Rendezvous
from sweepgrad.audit.replay.tape import Tape
from sweepgrad.audit.spawning import Spawning
from sweepgrad.audit.standin import excuses
from sweepgrad.audit.standin.gpus import Gpus
from sweepgrad.audit.watcher import Watcher
from sweepgrad.folder.files import write_json
from sweepgrad.folder.round import Heartbeat
from sweepgrad.folder.store import CellFolder
from sweepgrad.ledger import Replay
from sweepgrad.runtime.group import Seat, sharing
from sweepgrad.spec import inputs, source
from sweepgrad.spec.cell import Cell


def run_script(
    cell: Cell, fingerprint: str, folder: CellFolder, seat: Seat, heartbeat: Heartbeat, replay: Replay | None
) -> None:
    """The main run, unless it is a `replay`."""
    source.require_unchanged(cell, fingerprint)
    own_files = source.own_files(source.locate(cell))
    layout = (cell.reference() if replay and replay.alone else None) or cell
    rewriting.set_variables(layout)
    rendezvous = Rendezvous(seat, heartbeat.round)
    os.environ.update(
        MASTER_ADDR=seat.host,
        MASTER_PORT=str(rendezvous.port),
        ROLE_RANK=str(seat.rank),
        ROLE_WORLD_SIZE=str(seat.world_size),
        ROLE_NAME="default",
        TORCHELASTIC_RUN_ID=heartbeat.round.path.name,
        TORCHELASTIC_RESTART_COUNT="0",
        TORCHELASTIC_MAX_RESTARTS="0",
        WANDB_MODE="disabled",  # The script's own runs would mix with the sweep's.
    )
    if cell.device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    torch.set_num_threads(seat.threads)
    heartbeat.announce(phase="probe" if replay else "train", steps=cell.steps)
    baseline, modules = _peak_resident(), inputs.Modules()
    with open(folder.ledger(seat.rank, replay.name if replay else None), "w") as file:
        os.register_at_fork(before=lambda: None if file.closed else file.flush())  # Or a child would write it again.
        watcher = Watcher(file, replay.steps if replay else cell.steps, cell.watch, heartbeat)
        if replay:
            watcher.make_it_a_replay(replay, Tape(folder.tape, replay.ranks))
        look_at_the_files = files.protect(cell, folder, heartbeat.round, replay.name if replay else None, watcher.fact)
        rewriting.install(layout, watcher.fact)
        real = 0 if cell.device == "cpu" else torch.cuda.device_count()
        shown = standin.install(
            max(seat.local_size, cell.gpus_shown or 0) if cell.stand_in else real, real, watcher.fact
        )
        rendezvous.install(watcher.give_up)
        inheritance = Inheritance(rendezvous, own_files, in_a_replay=replay is not None)
        Spawning(rendezvous, inheritance, watcher.fact, trained=lambda: watcher.recorder.step > 0)
        try:
            watcher.run(layout.command(), own_files, partial(_excuse, shown, rendezvous))
        finally:
            look_at_the_files()
        file.flush()
        os.fsync(file.fileno())
    if seat.rank == 0 and not replay and (stamps := modules.stamps()):
        write_json(folder.inputs_file, stamps)
    gpus = torch.cuda.device_count() if torch.cuda.is_initialized() else 0
    memory = torch.cuda.max_memory_allocated() if gpus else _peak_resident() - baseline
    write_json(
        heartbeat.round.file("done", seat.rank), {"memory": memory, "shared": sharing(seat, gpus)}, durable=False
    )
    rendezvous.close(stopped=watcher.recorder.step >= watcher.steps)


def _excuse(gpus: Gpus, rendezvous: Rendezvous, error: Exception) -> str | None:
    """Why this error is not the script's fault, if it is not."""
    if reason := rendezvous.why_another_left() or excuses.excuse(gpus, error):
        rendezvous.leave(reason)
    return reason


def _peak_resident() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
