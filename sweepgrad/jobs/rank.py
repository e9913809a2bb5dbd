"""The life of one rank. Under Slurm, `python -m sweepgrad.jobs.rank ROUND` is the task that srun starts."""

import contextlib
import faulthandler
import os
import re
import signal
import sys
import time
from collections import defaultdict
from pathlib import Path

from sweepgrad.folder.files import Json, read_json
from sweepgrad.folder.plan import Entry
from sweepgrad.folder.round import Heartbeat, Journal, Round
from sweepgrad.folder.store import Store, locked
from sweepgrad.jobs import failures
from sweepgrad.jobs.forked import Forked, import_torch
from sweepgrad.jobs.usage import Usage
from sweepgrad.ledger import Replay
from sweepgrad.sandbox import aftermath
from sweepgrad.sandbox.entry import Sandbox
from sweepgrad.sandbox.files import libraries
from sweepgrad.spec import inputs, machine
from sweepgrad.spec.request import INSIDE_A_RANK

PAUSE_S = 0.05  # between checks on a rank under Slurm
MOST_OF_A_KIND = 500  # files with one suffix. More are a data set.


def rank_main(round: Round, orders: Json, rank: int, local_rank: int, local_size: int, node: int = 0) -> int:
    """Returns the exit status."""
    from sweepgrad.runtime.meeting import RankInfo

    heartbeat = Heartbeat(round, rank)
    rank_info = RankInfo(rank, orders["world_size"], local_rank, local_size, orders["threads"], orders["cores"], node)
    try:
        _settle_in(heartbeat)
        if rank_info.cores and rank_info.world_size > 1 and local_size * rank_info.threads >= rank_info.cores:
            machine.take_turns()
        os.environ.update(
            RANK=str(rank),
            WORLD_SIZE=str(rank_info.world_size),
            LOCAL_RANK=str(local_rank),
            LOCAL_WORLD_SIZE=str(local_size),
            GROUP_RANK=str(node),
        )
        store, cells = Store(orders["folder"]), [(name, Entry.from_json(entry)) for name, entry in orders["cells"]]
        if orders["script"]:
            from sweepgrad.audit.launch import run_script

            name, entry = cells[0]
            replay = Replay(**orders["replay"]) if orders["replay"] else None
            heartbeat.enter(name, store.cell(name).log(rank, replay.name if replay else None))
            run_script(_sandbox(round, orders), entry.source, rank_info, heartbeat, replay)
        else:
            from sweepgrad.training.job import run_cells

            # Preemption sends SIGTERM, and SIGKILL a little later: there may be time for a checkpoint.
            signal.signal(signal.SIGTERM, lambda *_: setattr(heartbeat, "told_to_pause", True))
            _note_files_that_may_hold_secrets(round.journal(rank), store)
            run_cells(store, cells, rank_info, heartbeat, orders["checkpoint_every_s"], orders.get("choose_next"))
        return 0
    except BaseException as error:
        failures.report(heartbeat, error)
        return 1
    finally:
        with contextlib.suppress(Exception):
            sys.stdout.flush()
            sys.stderr.flush()


def _sandbox(round: Round, orders: Json) -> Sandbox:
    name, stored = orders["cells"][0]
    entry = Entry.from_json(stored)
    return Sandbox(entry.settings, Store(orders["folder"]).cell(name), round, bool(orders["replay"]), entry.brief)


def _note_files_that_may_hold_secrets(journal: Journal, store: Store) -> None:
    """As a script's tracer does."""
    not_the_users = (f"{store.cells}/", f"{store.jobs}/", f"{Path(__file__).parents[1]}/", *libraries.FOLDERS)
    seen: dict[str, set[str]] = defaultdict(set)  # by suffix

    def note(path: str) -> None:
        suffix = os.path.splitext(path)[1]
        if path in seen[suffix] or len(seen[suffix]) > MOST_OF_A_KIND or path.startswith(not_the_users):
            return
        seen[suffix].add(path)
        if inputs.is_the_users(path):
            journal.note("read", path=path)

    inputs.on_reading(note)


def _settle_in(heartbeat: Heartbeat) -> None:
    os.environ[INSIDE_A_RANK] = "1"
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])  # A local job is started with it blocked.
    for number in (signal.SIGTERM, signal.SIGCONT, signal.SIGUSR2):  # The supervisor's handlers came with the fork.
        signal.signal(number, signal.SIG_DFL)
    faulthandler.enable()
    faulthandler.register(
        signal.SIGUSR1, os.open(heartbeat.round.file("stack", heartbeat.rank), os.O_WRONLY | os.O_CREAT)
    )


def _tasks_on_this_node(node: int) -> int:
    """Slurm writes 4,4,3 as "4(x2),3"."""
    counts = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ["SLURM_STEP_TASKS_PER_NODE"])
    return [int(count) for count, repeats in counts for _ in range(int(repeats or 1))][node]


def _host_one_rank(round: Round) -> int:
    """The rank is a child process, so that this one can report the signal that killed it."""
    forwarded: list[int] = []
    for number in (signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, lambda number, _: forwarded.append(number))
    orders = read_json(round.orders_file)
    if orders is None:
        sys.exit(
            f"{round.orders_file} cannot be read. The sweep's folder must be on a file system that all nodes share."
        )
    import_torch(orders["threads"], orders["script"])
    rank, local_rank, node = (int(os.environ[f"SLURM_{name}"]) for name in ("PROCID", "LOCALID", "NODEID"))
    child = Forked(round, [rank], lambda _: rank_main(round, orders, rank, local_rank, _tasks_on_this_node(node), node))
    usage = Usage(Store(orders["folder"]), round, child.pids if orders.get("system_metrics") else {})
    while (code := child.poll()) is None:
        usage.sample()
        while forwarded:
            child.signal(forwarded.pop())
        time.sleep(PAUSE_S)
    child.stop()
    if orders["script"]:  # The last of this node's ranks to end clears its temporary folders.
        round.file(f"ended{node}", rank).touch()
        if len(list(round.path.glob(f"ended{node}-*"))) == _tasks_on_this_node(node):
            with locked(round.file("clearing", node)):
                aftermath.clear_this_node(_sandbox(round, orders))
    return int(code != 0)


if __name__ == "__main__":
    sys.exit(_host_one_rank(Round(Path(sys.argv[1]))))
