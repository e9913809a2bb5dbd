"""Put a rank into its sandbox."""

import os
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from sweepgrad.errors import TaskError
from sweepgrad.folder.files import exists
from sweepgrad.folder.round import Journal, Round
from sweepgrad.folder.store import CellFolder, ScriptFiles
from sweepgrad.sandbox import support
from sweepgrad.sandbox.files import calls
from sweepgrad.sandbox.files.changes import Changes
from sweepgrad.sandbox.files.copies import Copies
from sweepgrad.sandbox.files.libraries import Libraries
from sweepgrad.sandbox.files.reads import Reads
from sweepgrad.sandbox.files.shortcut import Shortcut
from sweepgrad.sandbox.files.view import View
from sweepgrad.sandbox.files.written import WrittenFiles
from sweepgrad.sandbox.kernel import landlock, tracer
from sweepgrad.sandbox.kernel.call import Handler
from sweepgrad.sandbox.network import certificates, trackers
from sweepgrad.sandbox.network.calls import SocketCalls
from sweepgrad.sandbox.network.destinations import Destinations
from sweepgrad.sandbox.network.proxy import Proxy
from sweepgrad.spec import addresses
from sweepgrad.spec.cell import Cell

Extend = Callable[[dict[str, Handler], View], dict[str, Handler]]


@dataclass(frozen=True)
class Sandbox:
    """What one run of a script may do."""

    cell: Cell
    folder: CellFolder
    round: Round
    is_replay: bool = False
    is_look: bool = False

    @property
    def is_main(self) -> bool:
        """Only a cell's main run gets what `files` and `network` allow."""
        return not (self.is_replay or self.is_look)

    @property
    def checks_a_resume(self) -> bool:
        return self.is_replay and self.cell.resume_with is not None and exists(self.folder.resume.orders_file)

    @property
    def protects_files(self) -> bool:
        return self.cell.files == "protect" or not self.is_main

    @property
    def guards_network(self) -> bool:
        return self.cell.network == "read" or not self.is_main

    @property
    def files(self) -> ScriptFiles:
        return self.folder.script_files(self.is_replay)

    def trees(self) -> dict[str, str]:
        """By folder: the one that takes the run's changes under it."""
        temporary = {root: str(tree) for root, tree in self.round.temporary_trees().items()}
        return {"/": str(self.files.outside)} | temporary | {os.getcwd(): str(self.files.inside)}

    def written(self) -> WrittenFiles:
        return WrittenFiles(self.trees(), self.files.deleted, list(self.round.temporary_trees()))

    def enter(self, rank: int, on_one_node: bool = True, extend: Extend | None = None) -> None:
        """Returns in a child process, whose parent is now its tracer. Threads that run by then stay in that parent.

        `extend` may change the tracer's handlers, if files are protected.
        """
        journal = self.round.journal(rank)
        if not self.cell.needs_protection and support.why_unprotected():
            return journal.note("untraced")
        authority, reads = certificates.Certificates(), Reads(journal)
        proxy = None
        if self.guards_network:
            os.environ.update(trackers.OFFLINE | certificates.variables())
            allowed = [addresses.parse(word) for word in (self.cell.network_allow or "").split()]
            proxy = Proxy(Destinations(allowed, self.round.listening), authority, journal)
        to_read = authority.to_read if proxy else lambda path: path
        changes = self._protect_files(journal, on_one_node) if self.protects_files else None
        if changes:
            handlers = calls.FileCalls(changes, reads, journal, to_read, self.checks_a_resume).handlers()
        else:
            handlers = calls.in_place(reads, to_read)
        if changes or proxy:
            handlers |= SocketCalls(changes, proxy).handlers()
        if extend and changes:
            handlers = extend(handlers, changes.view)
        usual, tempfile.tempdir = tempfile.tempdir, str(self.round.path)  # for the tracer's own files
        try:
            tracer.fork_traced(handlers)
        except OSError as error:
            raise TaskError(support.refusal(f"ptrace or seccomp does not work here ({error.strerror})")) from None
        tempfile.tempdir = usual
        reads.watch_imports()
        Shortcut(reads, Libraries(changes.view if changes else None)).install()

    def _protect_files(self, journal: Journal, on_one_node: bool) -> Changes:
        own = [self.folder.path, self.round.path, self.folder.spares]
        writable: list[Path] = [*own, *self.round.temporary_trees().values()]
        for folder in writable:
            folder.mkdir(0o700, exist_ok=True)
        landlock.restrict(map(str, writable))  # The tracer too, so that no fault of its own can reach a user's file.
        view = View(self.trees(), str(self.files.deleted), map(str, own), shared_by_nodes=not on_one_node)
        return Changes(view, Copies(self.folder.spares, journal))
