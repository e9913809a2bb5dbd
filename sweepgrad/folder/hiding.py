"""The secrets that a round's ranks may have seen. They are hidden as things are written, and are themselves not kept.

So what a folder shows does not depend on the shell that reads it, or on the files as they are by then.
"""

import functools
import os
from collections import Counter, defaultdict
from pathlib import Path

from sweepgrad import ledger
from sweepgrad.folder.files import read_lines, write_text
from sweepgrad.folder.round import Round
from sweepgrad.secrets import credentials, secret_files
from sweepgrad.secrets.hidden import Secrets

MOST_ALIKE = 30  # files of one kind in one folder. More are a data set.
MOST_FILES = 500  # with one suffix, so that a data set of images crowds out no config file


class RoundSecrets:
    def __init__(self, round: Round, given: Secrets) -> None:
        self.round, self._secrets = round, given
        self._notes = 0  # that have been looked at
        self._files: dict[str, set[str]] = defaultdict(set)  # by suffix
        self._alike: Counter[tuple[str, str]] = Counter()

    def now(self) -> Secrets:
        """Those given, those of this process's environment, and those in what the ranks have read so far."""
        notes = self.round.notes()
        found: list[tuple[str, object]] = []
        for note in notes[self._notes :]:
            if note["kind"] == "read" and self._is_worth_a_look(note["path"]):
                found += secret_files.in_file(Path(note["path"]))
            elif note["kind"] == "variable" and credentials.is_opaque(value := os.environ.get(note["name"], "")):
                found.append((note["name"], value))
        self._notes, self._secrets = len(notes), self._secrets.with_more(found)
        return self._secrets

    def _is_worth_a_look(self, path: str) -> bool:
        suffix = os.path.splitext(path)[1]
        if path in self._files[suffix] or len(self._files[suffix]) >= MOST_FILES:
            return False
        kind = os.path.dirname(path), suffix
        self._alike[kind] += 1
        if worth := self._alike[kind] <= MOST_ALIKE:
            self._files[suffix].add(path)
        return worth


@functools.cache
def in_a_rank(round: Round) -> RoundSecrets:
    """One for all of a task's cells, whose ranks write their ledgers whole."""
    return RoundSecrets(round, Secrets({}))


def in_a_ledgers_line(line: str, secrets: Secrets) -> str:
    """A fact may quote an error."""
    if not line.startswith('{"$":"Fact"') or secrets.hide(line, common=False) == line:
        return line
    fact = ledger.decode(line)
    fact.value = secrets.hide(fact.value, common=False)
    return ledger.encode(fact)


def in_a_ledger(path: Path, secrets: Secrets) -> None:
    lines = [line.rstrip("\n") for line in read_lines(path)] if secrets else []
    if (hidden := [in_a_ledgers_line(line, secrets) for line in lines]) != lines:
        write_text(path, "".join(f"{line}\n" for line in hidden))
