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
from typing import TYPE_CHECKING, NoReturn

import psutil

from sweepgrad.errors import BadInput
from sweepgrad.folder.files import Json, read_json, write_json
from sweepgrad.folder.plan import Entry
from sweepgrad.folder.round import Heartbeat, Journal, Round
from sweepgrad.folder.store import Store, locked
from sweepgrad.jobs import failures
from sweepgrad.jobs.claims import Claims
from sweepgrad.jobs.forked import Forked, import_torch
from sweepgrad.jobs.usage import Usage
from sweepgrad.ledger import Replay
from sweepgrad.sandbox.files import libraries
from sweepgrad.spec import inputs, machine, source
from sweepgrad.spec.request import INSIDE_A_RANK

if TYPE_CHECKING:
    from sweepgrad.runtime.meeting import RankInfo
    from sweepgrad.sandbox.entry import Sandbox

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
            _run_a_script(round, orders, rank_info, heartbeat)
        else:
            from sweepgrad.training.job import run_cells

            # Preemption sends SIGTERM, and SIGKILL a little later: there may be time for a checkpoint.
            signal.signal(signal.SIGTERM, lambda *_: setattr(heartbeat, "told_to_pause", True))
            _note_files_that_may_hold_secrets(round.journal(rank), store)
            if orders.get("choose_next"):  # It is a local job, whose cells may run side by side.
                Claims(store, round)
            _note_collectives_of_a_task(cells[0][1], heartbeat)
            run_cells(store, cells, rank_info, heartbeat, orders["checkpoint_every_s"], orders.get("choose_next"))
        return 0
    except BaseException as error:
        failures.report(heartbeat, error)
        return 1
    finally:
        with contextlib.suppress(Exception):
            sys.stdout.flush()
            sys.stderr.flush()


def _run_a_script(round: Round, orders: Json, rank_info: "RankInfo", heartbeat: Heartbeat) -> None:
    from sweepgrad.audit.launch import Entered, run_script

    name, entry = orders["cells"][0][0], Entry.from_json(orders["cells"][0][1])
    folder, replay = Store(orders["folder"]).cell(name), Replay(**orders["replay"]) if orders["replay"] else None
    heartbeat.enter(name, folder.log(rank_info.rank, replay.name if replay else None))

    def enter_the_sandbox() -> Entered:
        if "traced" in orders:  # This is the other Python, which was started inside it.
            return Entered(orders["traced"])
        from sweepgrad.audit.resume import running

        forked_as, sandbox = os.getpid(), _sandbox(round, orders)
        resume = running.prepare(sandbox, replay, rank_info, heartbeat)
        if (
            entry.settings.prepared
            and rank_info.local_rank == 0
            and not (orders["attempt"] or (resume and resume.resumed))
        ):
            sandbox.written().take_up(Path(entry.settings.prepared), rank_info.node)
        sandbox.enter(rank_info.rank, on_one_node=rank_info.local_size == rank_info.world_size)
        return Entered(os.getpid() != forked_as, resume)

    if entry.settings.python and "traced" not in orders:
        _become(entry.settings.python, round, orders | {"traced": enter_the_sandbox().traced}, rank_info)
    run_script(entry, folder, rank_info, heartbeat, replay, enter_the_sandbox, orders["total"], orders["attempt"])


def _become(python: str, round: Round, orders: Json, rank_info: "RankInfo") -> NoReturn:
    """jobs/other_python.py then calls `go_on`."""
    place = [rank_info.rank, rank_info.local_rank, rank_info.local_size, int(os.environ["GROUP_RANK"])]
    more = {"round": str(round.path), "place": place, "psutil": str(Path(psutil.__file__).parents[1])}
    file = round.file("other_python", rank_info.rank)
    write_json(file, orders | more | {"choose_next": None}, durable=False, private=True)
    os.environ["PATH"] = os.pathsep.join([os.path.dirname(python), os.environ.get("PATH", "")])
    os.execv(python, [python, "-P", "-u", str(Path(__file__).with_name("other_python.py")), str(file)])


def go_on(orders: Json) -> int:
    import_torch(orders["threads"], script=True)
    return rank_main(Round(Path(orders["round"])), orders, *orders["place"])


def _sandbox(round: Round, orders: Json) -> "Sandbox":
    from sweepgrad.sandbox.entry import Sandbox  # Another Python has not what this needs.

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


def _note_collectives_of_a_task(entry: Entry, heartbeat: Heartbeat) -> None:
    """Only a task that calls some of its own can part the ranks, so the others do not pay for it."""
    from sweepgrad.measure.collectives import CallLog, Progress

    with contextlib.suppress(BadInput, OSError):  # Loading the task will say what is wrong.
        files = source.own_files(source.locate(entry.settings)) if entry.settings.world_size > 1 else []
        if any(b"distributed" in path.read_bytes() for path in files):
            CallLog(heartbeat.round, heartbeat.rank, lambda: Progress(heartbeat.state["step"]))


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
        from sweepgrad.sandbox import aftermath

        round.file(f"ended{node}", rank).touch()
        if len(list(round.path.glob(f"ended{node}-*"))) == _tasks_on_this_node(node):
            with locked(round.file("clearing", node)):
                aftermath.clear_this_node(_sandbox(round, orders))
    return int(code != 0)


if __name__ == "__main__":
    sys.exit(_host_one_rank(Round(Path(sys.argv[1]))))
