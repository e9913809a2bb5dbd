"""What the parts of this check yield, and the words that they share."""

import os
from collections.abc import Iterable
from dataclasses import dataclass

from sweepgrad.diagnosis import wording
from sweepgrad.diagnosis.evidence.resume import Resume
from sweepgrad.ledger import Gap
from sweepgrad.ledger.resumes import Subject


@dataclass(frozen=True)
class NotResumed:
    """One thing that is otherwise than in the unbroken run."""

    subject: Subject
    text: str
    gap: Gap | None = None
    site: str | None = None


def shown(resume: Resume, paths: Iterable[str]) -> str:
    """Files as the user would type them, or their folder if they are several."""
    folder = resume.saving.folder if resume.saving else ""
    names = [path.removeprefix(f"{folder}/") for path in paths]
    folders = {os.path.dirname(name) for name in names}
    return min(folders) if len(names) > 2 and len(folders) == 1 and "" not in folders else wording.listed(names, 2)


def checkpoint(resume: Resume) -> str:
    """ "out/last.pt, written after update 5"."""
    files = resume.read if resume.took_the_checkpoint else resume.saved or resume.written
    newest = max(file.moment for file in files)
    return f"{shown(resume, (f.path for f in files if f.moment == newest))}, written after update {resume.step - 1}"


def on_ranks(ranks: list[int], resume: Resume) -> str:
    """The start of a sentence, unless it holds for all."""
    if len(ranks) == len(resume.pairs):
        return ""
    return f"on rank{'s' if len(ranks) > 1 else ''} {wording.listed(list(map(str, ranks)))}, "


def line_of(resume: Resume, subject: Subject) -> str | None:
    """Where that was loaded, or else where the checkpoint was."""
    wanted = (subject, Subject.LOADING, Subject.WEIGHTS)
    return next((lines.sites[one] for one in wanted for lines in resume.lines if one in lines.sites), None)
