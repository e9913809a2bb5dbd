"""Choose the runs that check a resume. It runs in the supervisor.

Most scripts need two: the unbroken one, and one that resumes from its first checkpoint.
"""

import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from sweepgrad import ledger
from sweepgrad.audit.resume.orders import ResumeOrders, kind_of
from sweepgrad.diagnosis.checks.resume import needs_a_second_look
from sweepgrad.diagnosis.evidence import of_script
from sweepgrad.diagnosis.evidence.resume import Resume
from sweepgrad.diagnosis.evidence.resume.runs import is_within
from sweepgrad.folder.files import Json, delete, exists, read_json, read_lines, write_text
from sweepgrad.folder.plan import Entry
from sweepgrad.folder.store import CellFolder
from sweepgrad.ledger import Fact, Replay, Role, Row, Seen
from sweepgrad.ledger.resumes import Intake, Lines, Moment, Opened, RestOfEpoch, Saving

MOST_SEARCHES = 3  # for another kind of checkpoint, each of which runs the script twice
KEPT_FACTS = (Seen.ENDED, Seen.UNJUDGEABLE, Seen.LINE)
KEPT_KINDS = (Moment, Intake, RestOfEpoch, Saving, Lines)
CODE = (".py", ".pyc", ".so", ".pyi")


class Resumes:
    def __init__(self, folder: CellFolder, entry: Entry, launch: Callable[[Replay], str | None]) -> None:
        """`launch` runs one, and returns its error if it did not finish."""
        self.cell, self.folder, self.entry, self.launch = folder, folder.resume, entry, launch
        self.ranks = entry.settings.world_size
        self._inputs: set[str] = set()  # the user's files that the unbroken run read

    def run(self) -> None:
        delete(self.folder.path)
        if self.entry.settings.resume_with is None or self.entry.brief:
            return
        main = self.cell.read_ledger(self.ranks)
        if main is None or of_script.find_obstacle(main, None):
            return
        self.folder.work.mkdir(parents=True)
        try:
            updates = max((row.step for row in main.of(Row)), default=0) if main.fact(Seen.ENDED) else None
            self._search(ResumeOrders(updates))
        finally:
            delete(self.folder.work)

    def _search(self, orders: ResumeOrders) -> None:
        """The first checkpoint may not be the one that the script resumes from, as with best.pt beside last.pt."""
        best = None
        for _ in range(MOST_SEARCHES):
            resume = self._attempt(orders)
            progress = (
                resume.got_the_weights,
                resume.took_the_checkpoint,
                not resume.never_written,
                bool(resume.saved),
            )
            if best is None or progress > best[0]:
                best = progress, {path: path.read_bytes() for path in self._records()}
            if resume.saving is None or not self._may_find_another(resume, resume.saving):
                break
            kinds = [kind_of(file.path) for file in resume.saving.files if file.moment == resume.saving.moment]
            orders = ResumeOrders(orders.updates, [*orders.missed, *resume.looked_for], [*orders.passed_over, *kinds])
        for path in self._records():
            path.unlink()
        if best:
            for path, content in best[1].items():
                path.write_bytes(content)

    def _may_find_another(self, resume: Resume, saving: Saving) -> bool:
        if resume.opened is None or resume.got_the_weights or (resume.opened_the_weights and not resume.looked_for):
            return False
        ended = resume.unbroken and resume.unbroken.fact(Seen.ENDED)
        return bool(saving.later) or not (ended or saving.updates > self.entry.settings.last_update)

    def _records(self) -> list[Path]:
        logs = (self.cell.log(rank, role) for role in Role.of_a_resume() for rank in range(self.ranks))
        return [*self.folder.ledgers(), *filter(Path.exists, logs)]

    def _attempt(self, orders: ResumeOrders) -> Resume:
        for path in self._records():
            path.unlink()
        self._launch(Role.UNBROKEN, orders, self.entry.settings.last_update)
        saving = self._read().saving
        if saving is None or saving.moment is None:
            return self._read()
        orders = replace(orders, checkpoint=[file.path for file in saving.files if file.moment])
        self._launch(Role.RESUMED, orders, saving.following, saving)
        resume = self._read()
        if resume.opened and (older := sorted(_older_checkpoints(saving, resume.opened))):
            orders = replace(orders, hidden=older)
            self._launch(Role.RESUMED, orders, saving.following, saving)
            resume = self._read()
        if needs_a_second_look(resume):
            self._launch(Role.RESUMED_AGAIN, orders, saving.following, saving)
            resume = self._read()
        return resume

    def _read(self) -> Resume:
        return Resume(self.folder.read_runs(self.ranks))

    def _launch(self, role: Role, orders: ResumeOrders, steps: int, saving: Saving | None = None) -> None:
        """Moves what is needed of its ledgers into the resume's folder."""
        orders.write(self.folder)
        self.folder.accesses_file.unlink(missing_ok=True)
        error = self.launch(Replay(role, steps, compared=[], watched_until=0, passes=[], at_the_model=False))
        accesses = read_json(self.folder.accesses_file) or {}
        if saving is None:
            self._inputs = set(accesses.get("inputs", ()))
        for rank in range(self.ranks):
            source = self.cell.ledger(rank, role)
            entries = list(filter(_is_kept, map(ledger.decode, read_lines(source)))) if exists(source) else []
            last = max((place for place, entry in enumerate(entries) if isinstance(entry, Lines)), default=0)
            entries = [entry for place, entry in enumerate(entries) if place >= last or isinstance(entry, Fact)]
            if rank == 0 and saving:
                entries.append(self._opened(saving, accesses, orders, error))
            elif rank == 0 and error:
                entries.append(Fact(Seen.REPLAY_FAILED, error))
            write_text(self.folder.ledger(rank, role), "".join(ledger.encode(entry) + "\n" for entry in entries))
            source.unlink(missing_ok=True)

    def _opened(self, saving: Saving, accesses: Json, orders: ResumeOrders, error: str | None) -> Opened:
        """A file that is newer than the unbroken run left it is the resumed run's own."""
        modified = accesses.get("reopened", {})
        return Opened(
            [file.path for file in saving.files if file.path in modified and modified[file.path] <= file.modified],
            [path for path in accesses.get("missed", ()) if not path.endswith(CODE)],
            accesses.get("listed", []),
            [path for path in accesses.get("inputs", ()) if path not in self._inputs and not path.endswith(CODE)],
            orders.hidden,
            error,
            bool(error and accesses.get("raised")),
        )


def _is_kept(entry: Any) -> bool:
    return entry.name in KEPT_FACTS if isinstance(entry, Fact) else isinstance(entry, KEPT_KINDS)


def _older_checkpoints(saving: Saving, opened: Opened) -> set[str]:
    """If it took the user's checkpoint-900 for the newest: that, and the others that differ only in their number."""
    new = [file.path for file in saving.files if file.moment]
    taken = {kind_of(path) for path in opened.older if not is_within(path, saving.named) or _is_among(new, saving)}
    alike = {path for own in new if kind_of(own) in taken for path in _others_like(Path(own))}
    return {path for path in alike if not any(is_within(file.path, [path]) for file in saving.files)}


def _is_among(files: list[str], saving: Saving) -> bool:
    """The words name the folder that these lie in."""
    return any(is_within(path, saving.named) for path in files)


def _others_like(path: Path) -> Iterator[str]:
    """The user's files and folders that are named like it, or like a folder of it inside the working directory."""
    for part in (path, *path.parents):
        if Path.cwd().is_relative_to(part):
            return
        if part.parent.is_dir():
            yield from (str(part.parent / name) for name in os.listdir(part.parent) if _is_like(name, part.name))


def _is_like(name: str, other: str) -> bool:
    return name != other and kind_of(name) == kind_of(other)
