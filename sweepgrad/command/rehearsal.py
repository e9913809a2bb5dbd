"""Run a shell command in the sandbox, and note the launches that it would make.

As a program, it reads its Orders as JSON and prints a Rehearsed. It is a process of its own, since it forks.
"""

import hashlib
import json
import os
import re
import signal
import sys
import time
import uuid
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path

from sweepgrad.folder.files import delete, tail
from sweepgrad.folder.hiding import RoundSecrets
from sweepgrad.folder.round import Round
from sweepgrad.folder.store import Store
from sweepgrad.jobs.forked import Forked, adopt_orphans
from sweepgrad.sandbox import aftermath
from sweepgrad.sandbox.entry import Sandbox
from sweepgrad.sandbox.files.view import View
from sweepgrad.sandbox.files.written import MARKS
from sweepgrad.sandbox.shell import catching, programs, telling
from sweepgrad.secrets.hidden import Secrets
from sweepgrad.spec.cell import Cell
from sweepgrad.spec.launch import UNSET

AFTER_A_LAUNCH_S = 15  # for the next one. What follows a launch often waits for its results.
PAUSE_S, LOG_LINES = 0.005, 8
OF_THE_SHELL = re.compile(r"PWD|OLDPWD|SHLVL|_|BASH_FUNC_.*|PS\d|SWEEPGRAD_(?!TASKS).*|LC_CTYPE")
A_FURTHER_NODE = re.compile(r"--(node|machine).rank[= ][1-9]")


@dataclass(frozen=True)
class Orders:
    cell: dict[str, object]
    text: str  # for bash
    looks: str  # the folder
    gpus: int
    seconds: float


@dataclass(frozen=True)
class Noted:
    """One launch."""

    words: list[str]
    variables: dict[str, str]  # that were set on the way
    folder: str


@dataclass
class Rehearsed:
    launches: list[Noted] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)  # programs
    prepared: str | None = None  # what was written before the wanted launch
    made: dict[str, str] = field(default_factory=dict)  # where those of its words lie that name such a file
    ended: str | None = None  # how, unless it ended well
    output: str = ""  # the last lines


class Rehearsal:
    def __init__(self, orders: Orders) -> None:
        self.orders, self.cell, self.store = orders, Cell.restore(orders.cell), Store(orders.looks)
        self.round = Round(self.store.path / f"shell-{uuid.uuid4().hex[:8]}")
        self.sandbox = Sandbox(self.cell, self.store.cell(self.round.path.name), self.round, is_look=True)
        self.told, self.missing = self.round.path / "told", self.round.path / "missing"
        self.log, self.kept = self.round.path / "output", self.round.path / "kept"
        self.found = Rehearsed()

    def run(self) -> Rehearsed:
        for folder in (self.round.path, self.told, self.kept, self.sandbox.folder.path):
            folder.mkdir(0o700, parents=True)
        programs.make_the_missing(self.missing)
        shell = Forked(self.round, [0], self._shell)
        try:
            try:
                self._listen(shell)
            finally:
                shell.stop()
            self._keep_what_was_prepared()
            self._quote_its_output()
        finally:
            aftermath.clear(self.sandbox)
            self.round.discard()
            delete(self.sandbox.folder.path)
        return self.found

    def _shell(self, rank: int) -> int:
        """Returns once all that it has started has ended, as a launch may be sent to the background."""
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        for stream in (1, 2):
            os.dup2(os.open(self.log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600), stream)
        self.sandbox.enter(0, extend=partial(catching.handlers, self.missing))
        adopt_orphans()
        path = [os.path.dirname(self.cell.python or sys.executable), os.environ.get("PATH", ""), str(self.missing)]
        os.environ.update({"PATH": os.pathsep.join(path), "WANDB_MODE": "disabled"})
        os.environ.update({telling.FOLDER: str(self.told), telling.GPUS: str(self.orders.gpus)})
        os.chdir(self.cell.workdir or ".")
        (self.round.path / "variables").write_text(json.dumps(dict(os.environ)))
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        shell, status = os.spawnvp(os.P_NOWAIT, "bash", ["bash", "-c", self.orders.text]), 0
        while True:
            try:
                child, its_status = os.wait()
            except ChildProcessError:
                return abs(os.waitstatus_to_exitcode(status))
            status = its_status if child == shell else status

    def _listen(self, shell: Forked) -> None:
        deadline = time.monotonic() + self.orders.seconds
        while (status := shell.poll()) is None:
            for message in sorted(self.told.glob("*.json")):
                if self._hear(**json.loads(message.read_text())):
                    if len(self.found.launches) == self.cell.launch:
                        return
                    deadline = time.monotonic() + (self.orders.seconds if self.cell.launch else AFTER_A_LAUNCH_S)
                message.unlink()
            if time.monotonic() > deadline:
                self.found.ended = "was stopped, as it took too long"
                return
            time.sleep(PAUSE_S)
        self.found.ended = f"ended with status {status}" if status else None

    def _hear(self, what: str, words: list[str], variables: dict[str, str], folder: str) -> bool:
        """Whether it was a new launch."""
        launches = self.found.launches
        if what == telling.LEFT_OUT:
            self.found.left_out.append(words[0])
            return False
        noted = Noted(words, self._changed(variables), folder)
        is_a_further_rank = noted.variables.get("RANK", "0") != "0" or A_FURTHER_NODE.search(" ".join(words))
        if noted in launches or (is_a_further_rank and (launches or "RANK" in noted.variables)):
            return False
        if what != telling.TRAINS and len(launches) + 1 == (self.cell.launch or 1):
            self.sandbox.written().put_aside(self.kept, 0)  # A Python that trains has written files of its own by then.
        if what != telling.STARTS:
            launches.append(noted)
        return what != telling.STARTS

    def _changed(self, variables: dict[str, str]) -> dict[str, str]:
        before = json.loads((self.round.path / "variables").read_text())
        changed = {name: value for name, value in variables.items() if before.get(name) != value}
        if "PATH" in changed:
            changed["PATH"] = changed["PATH"].replace(f"{os.pathsep}{self.missing}", "")
        changed = {name: value for name, value in changed.items() if not OF_THE_SHELL.fullmatch(name)}
        if gone := sorted(name for name in before.keys() - variables.keys() if not OF_THE_SHELL.fullmatch(name)):
            changed[UNSET] = ",".join(gone)
        return changed

    def _keep_what_was_prepared(self) -> None:
        """Under a name that follows from its content, so that a finished cell stays finished."""
        wanted = self.found.launches[(self.cell.launch or 1) - 1 :][:1]
        paths = sorted(filter(_counts, self.kept.glob("*/**/*")))
        if not (wanted and paths):
            return
        digest = hashlib.sha256()
        for path in paths:
            digest.update(os.fsencode(path.relative_to(self.kept)))
            if path.is_file() and not path.is_symlink():
                with open(path, "rb") as file:
                    digest.update(hashlib.file_digest(file, "sha256").digest())
        prepared = self.store.path / f"prepared-{digest.hexdigest()[:12]}"
        if not prepared.exists():
            self.kept.rename(prepared)
        trees = self.sandbox.written().as_kept(prepared)
        view = View({root: tree for root, tree in trees.items() if root != MARKS}, trees[MARKS], [], False)
        for word in (word.rpartition("=")[2] for word in wanted[0].words):
            copy = view.copy_of(os.path.normpath(os.path.join(wanted[0].folder, word)))
            if (
                os.path.isfile(copy)
                and os.path.getsize(copy)
                and word.endswith((".py", ".json", ".yaml", ".yml", ".toml"))
            ):
                self.found.made[word] = copy
        self.found.prepared = str(prepared)

    def _quote_its_output(self) -> None:
        given = Secrets({}, [{"script": self.orders.text}, *(noted.variables for noted in self.found.launches)])
        self.found.output = RoundSecrets(self.round, given).now().hide(tail(self.log, LOG_LINES))


def _counts(path: Path) -> bool:
    """A file, a link or a new empty folder. Others were only copied on the way to those, or to bytecode."""
    return path.is_symlink() or not path.is_dir() or not any(path.iterdir())


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        print(json.dumps(asdict(Rehearsal(Orders(**json.load(sys.stdin))).run())))
    except KeyboardInterrupt:
        sys.exit(1)
    except OSError as error:
        sys.exit(str(error))
