"""One rank of a script's cell: give it torchrun's environment, and run it."""

import contextlib
import os
import resource
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import torch

from sweepgrad.audit import calls, plain, rewriting
from sweepgrad.audit.inheritance import Inheritance
from sweepgrad.audit.live.loggers import Loggers
from sweepgrad.audit.observers import variables
from sweepgrad.audit.rank import Ran, Rank
from sweepgrad.audit.rendezvous import Rendezvous
from sweepgrad.audit.replay.tape import Tape
from sweepgrad.audit.size import sizing
from sweepgrad.audit.spawning import Spawning
from sweepgrad.audit.watcher import Watcher
from sweepgrad.folder.files import write_json
from sweepgrad.folder.plan import Entry
from sweepgrad.folder.round import Heartbeat
from sweepgrad.folder.store import CellFolder
from sweepgrad.ledger import Replay, Role
from sweepgrad.measure import patching
from sweepgrad.runtime import hardware
from sweepgrad.runtime.group import sharing
from sweepgrad.runtime.meeting import RankInfo
from sweepgrad.sandbox import standin
from sweepgrad.sandbox.kernel import libc
from sweepgrad.sandbox.preload import checking
from sweepgrad.sandbox.standin import excuses
from sweepgrad.sandbox.standin.gpus import Gpus
from sweepgrad.spec import source
from sweepgrad.spec.cell import Cell

if TYPE_CHECKING:
    from sweepgrad.audit.resume.running import ResumeRun


class Entered(NamedTuple):
    traced: bool  # The rank now has a tracer.
    resume: "ResumeRun | None" = None  # It has to be set up before the sandbox is entered.


def run_script(
    entry: Entry,
    folder: CellFolder,
    rank_info: RankInfo,
    heartbeat: Heartbeat,
    replay: Replay | None,
    enter_the_sandbox: Callable[[], Entered],
    total: int | None,
    attempt: int,
) -> None:
    """The main run, unless it is a `replay`. `total` is the number of updates to expect, if that is known."""
    cell, fingerprint = entry.settings, entry.source
    source.require_unchanged(cell, fingerprint)
    own_files = source.own_files(source.locate(cell))
    layout = (cell.reference() if replay and replay.alone and not replay.against else None) or cell
    rewriting.set_variables(layout)
    found = hardware.choose(cell.device, rank_info.local_size, heartbeat.round)
    real = len(found.names)
    claimed = max(rank_info.local_size, cell.gpus_shown or 0) if cell.stand_in else real
    _set_gpu_variables(found.names, claimed)
    traced, resume = enter_the_sandbox()
    rendezvous = Rendezvous(rank_info, heartbeat.round)
    os.environ.update(
        MASTER_ADDR=rendezvous.host,
        MASTER_PORT=str(rendezvous.port),
        GROUP_WORLD_SIZE=str(-(-rank_info.world_size // rank_info.local_size)),
        ROLE_RANK=str(rank_info.rank),
        ROLE_WORLD_SIZE=str(rank_info.world_size),
        ROLE_NAME="default",
        TORCHELASTIC_RUN_ID=heartbeat.round.path.name,
        TORCHELASTIC_RESTART_COUNT="0",
        TORCHELASTIC_MAX_RESTARTS="0",
        WANDB_MODE="disabled",  # The script's own runs would mix with the sweep's.
    )
    rewriting.set_those_of_a_task(layout)
    torch.set_num_threads(rank_info.threads)
    heartbeat.announce(phase="probe" if replay else "train", steps=total, traced=traced)
    baseline, journal = _peak_resident(), heartbeat.round.journal(rank_info.rank)
    variables.watch(lambda name: journal.note("variable", name=name))
    rank = Rank(cell, folder, rendezvous, heartbeat, own_files, claimed, real, attempt)
    ran = plain.run(rank, is_timed=entry.brief) if cell.is_plain else _under_the_recorder(rank, layout, replay, resume)
    gpus, memory = 0, _peak_resident() - baseline
    if torch.cuda.is_initialized():
        gpus = torch.cuda.device_count()
        memory = max(map(torch.cuda.max_memory_allocated, range(gpus)))
        if not rendezvous.left_early:
            torch.cuda.synchronize()  # The other ranks may need a collective that is still queued here.
    device = ran.device or torch.device("cuda:0" if gpus else "cpu")
    gpu = device.index if device.type == "cuda" else None
    ran_on = found.ran_on(gpu, rendezvous.backend and ("gloo" if gpu is None else rendezvous.backend))
    report = {"memory": memory, "shared": sharing(rank_info, gpus), "ran_on": ran_on} | ran.report
    write_json(heartbeat.round.file("done", rank_info.rank), report, durable=False)
    rendezvous.close(ran.reached_its_steps)


def _under_the_recorder(rank: Rank, layout: Cell, replay: Replay | None, resume: "ResumeRun | None") -> Ran:
    cell, folder, rendezvous, heartbeat = rank.cell, rank.folder, rank.rendezvous, rank.heartbeat
    libc.keep_freed_memory()
    with open(folder.ledger(heartbeat.rank, replay.name if replay else None), "w") as file:
        os.register_at_fork(before=lambda: None if file.closed else file.flush())  # Or a child would write it again.
        watcher = Watcher(file, replay.steps if replay else cell.last_update, cell.watched, heartbeat)
        if replay and replay.role == Role.FAR_END:
            calls.run_to_the_far_end(watcher, replay, folder)
        elif replay and replay.role != Role.OTHER and not resume:
            watcher.make_it_a_replay(replay, Tape(folder.tape, replay.ranks))
        rewriting.install(layout, watcher.fact)
        ranks = rendezvous.rank_info.local_size
        excuse_its_size = sizing.install(cell, bool(replay), ranks, rank.real, watcher, rendezvous.give_up)
        shown = standin.install(rank.claimed, rank.real, watcher.fact)
        rendezvous.install(watcher.give_up)
        inheritance = Inheritance(rendezvous, rank.own_files, in_a_replay=replay is not None and not resume)
        Spawning(rendezvous, inheritance, watcher.fact, trained=lambda: watcher.recorder.step > 0)
        if cell.workdir:
            patching.run_in(cell.workdir)
        with (
            checking.of_imports(heartbeat),
            calls.noted(watcher, rendezvous.rank_info.world_size),
            _hearing_its_loggers(rank, watcher, bool(replay)),
        ):
            run = partial(resume.run, watcher, rendezvous) if resume else watcher.run
            run(layout.command(), rank.own_files, partial(_excuse, shown, rendezvous, excuse_its_size))
        file.flush()
        os.fsync(file.fileno())
    return Ran(watcher.device, watcher.recorder.step >= watcher.steps, {"stopped_early": not watcher.ended})


@contextlib.contextmanager
def _hearing_its_loggers(rank: Rank, watcher: Watcher, is_replay: bool) -> Iterator[None]:
    if is_replay:
        Loggers(watcher.on_log, lambda total: None)
        yield
        return
    book = rank.open_a_book(lambda: {"step": watcher.recorder.step})
    book.on_log = watcher.on_log
    with contextlib.closing(book):
        yield


def _set_gpu_variables(names: list[str], claimed: int) -> None:
    if names and (shown := os.environ.get("CUDA_VISIBLE_DEVICES")):  # Some scripts count their ranks in it.
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(shown.split(",")[:claimed])
    if any("RTX 40" in name for name in names):  # As `accelerate launch` does. Without them, Accelerate will not start.
        os.environ.setdefault("NCCL_P2P_DISABLE", "1")
        os.environ.setdefault("NCCL_IB_DISABLE", "1")


def _excuse(gpus: Gpus, rendezvous: Rendezvous, its_size: sizing.Excuse, error: Exception) -> str | None:
    """Why this error is not the script's fault, if it is not."""
    if reason := rendezvous.why_another_left() or excuses.excuse(gpus, error) or its_size(error):
        rendezvous.leave(reason)
    return reason


def _peak_resident() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
