"""A look: the first updates of a script, run only to see its layout. It is kept in the sweep's folder like a cell."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from sweepgrad.command.settings import Option
from sweepgrad.diagnosis.evidence import of_script, optimizers, samples, windows
from sweepgrad.diagnosis.evidence.batch_size import other_batch
from sweepgrad.diagnosis.evidence.update import Update
from sweepgrad.errors import OUT_OF_MEMORY
from sweepgrad.folder.store import CellFolder
from sweepgrad.ledger import Ledger, Seen
from sweepgrad.ledger.flags import Flag
from sweepgrad.report.formats import short
from sweepgrad.spec.cell import Cell

STEPS = 3  # so that one odd update does not decide


@dataclass(frozen=True)
class Trouble:
    """Why a job is too large for this machine."""

    kind: str  # model, memory, time, ranks or twin; or copy, if a small one failed for another reason
    text: str
    ranks: int = 0  # on which its model would fit


@dataclass(frozen=True)
class Look:
    log: str
    updates: list[Update] = field(default_factory=list)  # none if it failed, or if no examples were seen
    joined: int = 0  # the ranks that it started itself, or else those in its process group
    spawns: bool = False
    precision: str | None = None
    files: list[Path] = field(default_factory=list)
    options: list[Option] = field(default_factory=list)
    flags: list[Flag] = field(default_factory=list)
    given: dict[str, list[float]] = field(
        default_factory=dict
    )  # to its optimizers and generators: lr, seed, weight_decay
    whole: CellFolder | None = None  # of the same command, run for all updates or until it hung
    error: str | None = None  # that ended it
    trouble: Trouble | None = None
    lightning: bool = False  # It made the process group, and under plain python would have started the ranks.
    stuck: bool = False  # Its ranks hung, or were about to.
    cannot_be_judged: bool = False  # at any size
    peers: int = 1  # the ranks that share each layer

    @property
    def trained(self) -> bool:
        """It came as far as a backward, whose precision was then seen."""
        return self.precision is not None

    @property
    def window(self) -> int:
        return windows.usual(self.updates)

    @property
    def examples(self) -> int:
        return samples.typical(list(map(samples.examples, self.updates)))

    @property
    def sizes(self) -> list[int]:
        """The examples in a forward. Without a DataLoader to say so, they may lie along either of two axes."""
        pieces = [piece for update in self.updates for piece in samples.pieces(update)]
        first = samples.typical([piece.size or piece.shape[0] for piece in pieces])
        return [first, *(() if pieces[0].size else pieces[0].shape[1:2])]

    def holds_as_many_as(self, other: "Look") -> bool:
        return bool(self.updates) and other_batch(other.updates, self.updates) is None


class Looks:
    def __init__(self, run: Callable[[Cell], CellFolder], may_be_whole: bool = False) -> None:
        """`run` runs a cell to its end, with no replay and no reference.

        If looks `may_be_whole`, one that is likely to be a cell's main run goes on for all of that cell's updates.
        """
        self.run, self.may_be_whole = run, may_be_whole
        self.two_commands: list[Cell] = []  # if one is held against the other: both, without their launchers
        self._taken: dict[str, Look] = {}

    def __len__(self) -> int:
        return len(self._taken)

    def at(self, cell: Cell, whole: bool = False) -> Look:
        key, may_grow = _what_runs(cell), bool(whole and self.may_be_whole and (cell.shrunk or cell.size == "small"))
        if key not in self._taken or (may_grow and self._taken[key].updates and not self._taken[key].whole):
            cell = replace(cell, infer="all", probe=True, audit_steps="auto")
            folder = self.run(cell) if whole and self.may_be_whole and cell.last_update >= STEPS else None
            look = _read(folder, cell) if folder else None
            # What went wrong may have come after the first updates. But a hang is waited for only once.
            if look is None or not (look.updates or look.stuck or look.trouble):
                short_run = self.run(replace(cell, steps=STEPS, watch=None))
                look = _read(short_run, cell)
                if look.stuck and cell.last_update >= STEPS and (cell.files, cell.network) == ("protect", "read"):
                    folder = folder or short_run
            self._taken[key] = replace(look, whole=folder)
        return self._taken[key]

    def stands_for(self, look: Look, cell: Cell) -> None:
        """The cell's command differs from the look's only by what it would have done anyway."""
        self._taken.setdefault(_what_runs(cell), look)

    def main_run_of(self, cell: Cell) -> CellFolder | None:
        look = self._taken.get(_what_runs(cell)) if cell.script and self._taken else None
        return look.whole if look else None


def _what_runs(cell: Cell) -> str:
    return repr(
        [
            cell.command(),
            cell.variables(),
            cell.rewrites(),
            cell.world_size,
            cell.gpus_shown,
            cell.device,
            cell.python,
            cell.workdir,
            cell.prepared,
            cell.size,
            cell.stand_in,
            bool(cell.shrunk),
        ]
    )


def _read(folder: CellFolder, cell: Cell) -> Look:
    record, ledger = folder.record(), folder.read_ledger(cell.world_size)
    if record and record.get("stuck"):
        return Look(short(folder.log(0)), joined=cell.world_size if record["mismatch"] else 0, stuck=True)
    look = _seen_in(ledger, short(folder.log(0))) if ledger else Look(short(folder.log(0)))
    if record and not record.get("error"):
        return look
    error = record["error"]["exception"] if record else ""
    trouble = Trouble("memory", error.partition("\n")[0]) if OUT_OF_MEMORY.search(error) else None
    failed = Look(look.log, files=look.files, options=look.options, flags=look.flags, given=look.given)
    return replace(failed, error=error.partition("\n")[0], trouble=trouble)


def _seen_in(ledger: Ledger, log: str) -> Look:
    started, groups = ([fact.value for fact in ledger.facts(name)] for name in (Seen.SPAWNS, Seen.GROUP))
    too_large, obstacle = ledger.fact(Seen.TOO_LARGE), ledger.fact(Seen.UNJUDGEABLE)
    updates = [] if of_script.find_obstacle(ledger, None) else windows.updates_of(optimizers.first(ledger))
    given = [fact.value for fact in ledger.facts(Seen.GIVEN)]
    return Look(
        log,
        updates[:STEPS] if updates and samples.pieces(updates[0]) else [],
        max(started or groups, default=0),
        bool(started),
        of_script.used_precision(ledger),
        list(dict.fromkeys(Path(fact.value) for fact in ledger.facts(Seen.READS))),
        list({repr(fact.value[:2]): Option(*fact.value) for fact in ledger.facts(Seen.OPTION)}.values()),
        [Flag(*flag) for fact in ledger.facts(Seen.FLAGS) for flag in fact.value],
        {key: sorted({value for name, value in given if name == key}) for key, _ in given},
        error=obstacle.value if obstacle else None,
        trouble=Trouble(**too_large.value) if too_large else None,
        lightning=any(fact.value == "Lightning" for fact in ledger.facts(Seen.USES)),
        cannot_be_judged=bool(obstacle and not (too_large or ledger.fact(Seen.COPY_FAILED))),
        peers=ledger.processes // ledger.world_size,
    )
