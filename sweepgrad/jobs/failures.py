"""Which rank failed first, and why. The others fail too, but only because their collectives lose a peer."""

import contextlib
import itertools
import re
import signal
import time
import traceback
from dataclasses import dataclass, replace
from pathlib import Path

from sweepgrad.errors import TaskError
from sweepgrad.folder.files import Json, tail, write_json
from sweepgrad.folder.round import AGAIN_PHASE, Heartbeat, Round
from sweepgrad.folder.store import Store
from sweepgrad.secrets.hidden import Secrets

ECHO = re.compile(
    r"Connection (closed|reset) by (remote )?peer|Broken pipe|Failed to recv, got 0 bytes|remote process exited"
    r"|NCCL communicator was aborted|ncclRemoteError"
)
OUT_OF_MEMORY = re.compile(r"exceeded .*memory limit|oom[-_]kill|Out Of Memory|is killed by signal: Killed")
TAKEN = re.compile(  # what a cell may lack because another has it
    r"already in use|invalid device ordinal|Invalid device id|No space left|shared memory|SIGBUS|Bus error"
    r"|Too many open files|temporarily unavailable|can't start new thread|Cannot allocate memory|database is locked",
    re.IGNORECASE,
)
RAISE_THE_TIMEOUT = "If it is only slow, raise hang_timeout_s."
# How much a failure quotes. The rest is in the log that it names.
LOG_LINES, OUTPUT_LINES = 8, 10  # of a job's log, and of what a script printed
SEARCHED_LINES = 200  # from the end of a script's log, for the start of its traceback
MOST_FRAMES = 12
LONGEST_MESSAGE, LONGEST_TRACEBACK = 2000, 8000  # characters
FILE_TAKEN = "Another cell is using the file"
MORE_MEMORY = "To ask Slurm for more memory, set hydra.launcher.mem_gb."
OURS = (str(Path(__file__).parents[1]), "<frozen ")


@dataclass(frozen=True)
class Failure:
    cell: str | None  # None if no rank got as far as a cell
    rank: int | None
    exception: str
    traceback: str = ""
    of_the_task: bool = False  # so that every cell with this task would fail the same way
    phase: str | None = None
    killed: bool = False  # as for using too much memory
    out_of_memory: bool = False  # an exception said so
    again: bool = False  # a rank asked for another try
    in_a_collective: bool = False  # It lost a peer or was aborted, as gloo does to ranks that disagree on a size.
    stuck: bool = False  # The ranks hung, or were about to. The same command would do so again.
    cut_short: bool = False  # A rank waited for one that sweepgrad had stopped.
    mismatch: Json | None = None  # the fields of a ledger's Mismatch

    def without(self, secrets: Secrets) -> "Failure":
        hidden = {name: secrets.hide(getattr(self, name)) for name in ("exception", "traceback")}
        return replace(self, **hidden, mismatch=self.mismatch and hide_in_a_mismatch(self.mismatch, secrets))

    def in_a_line(self) -> str:
        """The error, and the innermost place that the traceback names."""
        places = re.findall(r'File "(?:.*/)?(.+)", line (\d+)', self.traceback)
        if self.mismatch:
            places = [(site,) for site, _ in self.mismatch["lines"][:1]]
        where = f" (at {':'.join(places[-1])})" if places else ""
        return self.exception.strip().partition("\n")[0].removesuffix(RAISE_THE_TIMEOUT).strip() + where

    def as_record(self, store: Store, log: Path) -> Json:
        shown = self.without(Secrets({}))  # This process's own, for a failure that quotes a job's log.
        error = {"rank": self.rank, "exception": shown.exception, "traceback": shown.traceback}
        hang = {"stuck": True, "mismatch": shown.mismatch} if self.stuck else {}
        return {"error": error | {"log": str(log.relative_to(store.path))}} | hang

    def record(self, store: Store, cell: str, log: Path, provenance: Json | None = None) -> None:
        store.cell(cell).finish(self.as_record(store, log) | {"provenance": provenance})


def hide_in_a_mismatch(mismatch: Json, secrets: Secrets) -> Json:
    """It quotes lines of the script, and perhaps an error."""
    lines = [[site, secrets.hide(text)] for site, text in mismatch["lines"]]
    return mismatch | {"text": secrets.hide(mismatch["text"], common=False), "lines": lines}


def report(heartbeat: Heartbeat, error: BaseException) -> None:
    """Called by the rank that raised."""
    from sweepgrad.runtime.numerics import out_of_memory

    echo = isinstance(error, RuntimeError) and bool(ECHO.search(str(error)))
    cause = error.__cause__ if isinstance(error, TaskError) and error.__cause__ else error
    frames = [frame for frame in traceback.extract_tb(cause.__traceback__) if not frame.filename.startswith(OURS)]
    frames = list(itertools.dropwhile(lambda frame: "-packages/torch/" in frame.filename, frames))
    lines = traceback.format_list(frames[-MOST_FRAMES:]) + traceback.format_exception_only(cause)
    own_words = isinstance(error, TaskError)
    failure = {
        "time": time.time(),
        "cell": heartbeat.state["cell"],
        "exception": (str(error) if own_words else f"{type(error).__name__}: {error}")[:LONGEST_MESSAGE],
        "traceback": "".join(lines)[-LONGEST_TRACEBACK:] if cause is not error or (frames and not own_words) else "",
        "of_the_task": own_words and heartbeat.state["phase"] == "setup",
        "echo": echo,
        "out_of_memory": out_of_memory(error),
    }
    with contextlib.suppress(OSError, ValueError):
        traceback.print_exception(error)
    if echo:
        time.sleep(1)  # Let the real failure be seen first.
    with contextlib.suppress(OSError):
        write_json(heartbeat.round.file("failure", heartbeat.rank), failure, durable=False)


def may_lack_room(failure: Failure) -> bool:
    """Whether it might not have happened with the whole machine."""
    return failure.killed or failure.out_of_memory or bool(TAKEN.search(failure.exception))


def with_output(failure: Failure, log: Path) -> Failure:
    """Adds the last lines that a script printed before it failed."""
    output = tail(log, SEARCHED_LINES).split("Traceback (most recent call last):")[0].splitlines()[-OUTPUT_LINES:]
    return replace(failure, traceback="\n".join([*output, failure.traceback]).strip("\n"))


def first_failure(round: Round, log: Path) -> Failure:
    heartbeats = round.read("pulse")
    first = _earliest(round, heartbeats, log)
    asking = next((heartbeat for heartbeat in heartbeats.values() if heartbeat["phase"] == AGAIN_PHASE), None)
    return replace(first, cell=asking["cell"], again=True) if asking else first


def _earliest(round: Round, heartbeats: dict[int, Json], log: Path) -> Failure:
    reports = round.read("death") | round.read("failure")
    if not reports:
        heartbeat = heartbeats.get(0, {})
        exception = "The ranks were ended from outside, as for using too much memory."
        return Failure(
            heartbeat.get("cell"),
            None,
            exception if heartbeat else "The ranks could not start.",
            tail(log, LOG_LINES),
            phase=heartbeat.get("phase"),
            killed=bool(heartbeat or OUT_OF_MEMORY.search(tail(log, LOG_LINES))),
        )
    rank, first = min(reports.items(), key=lambda item: (item[1].get("echo", False), item[1]["time"]))
    heartbeat = heartbeats.get(rank, {})
    if "code" in first:
        killed = first["code"] == -signal.SIGKILL
        death = Failure(heartbeat.get("cell"), rank, _death(first["code"]), phase=heartbeat.get("phase"), killed=killed)
        return replace(death, in_a_collective=first["code"] == -signal.SIGABRT)
    killed = bool(OUT_OF_MEMORY.search(first["exception"]))  # as a DataLoader says of its worker
    failure = Failure(first["cell"], rank, first["exception"], first["traceback"], first["of_the_task"], killed=killed)
    return replace(failure, out_of_memory=first.get("out_of_memory", False), in_a_collective=first["echo"])


def _death(code: int) -> str:
    if code > 0:
        return f"The process exited with status {code}."
    hint = ", as the kernel does when memory runs out" if code == -signal.SIGKILL else ""
    return f"The process was killed by {signal.Signals(-code).name}{hint}."
