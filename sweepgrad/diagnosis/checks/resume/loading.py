"""Was a checkpoint written, and did the resumed run take it up?"""

import os
from collections.abc import Iterator

from sweepgrad.diagnosis.answers import Answer, unknown
from sweepgrad.diagnosis.checks.resume.parts import NotResumed, checkpoint, line_of, shown
from sweepgrad.diagnosis.evidence.resume import Resume
from sweepgrad.diagnosis.evidence.resume.runs import is_within
from sweepgrad.ledger import Role, Seen
from sweepgrad.ledger.resumes import Saving, Subject

NOT_CHECKED = "The resume was not checked"


def differences(resume: Resume, searched_all: bool) -> Iterator[NotResumed]:
    """`searched_all`: the script came to its end within `steps`, so it writes no checkpoint that was not seen."""
    opened = resume.opened
    if opened is None or _cannot_follow(resume):
        return
    if opened.error:
        if opened.raised and resume.took_the_checkpoint and not _came_later(resume):
            site = next((lines.raised_at for lines in resume.lines if lines.raised_at), None)
            text = f'it fails, where the unbroken run went on: "{opened.error}"'
            yield NotResumed(Subject.LOADING, text, site=site or line_of(resume, Subject.LOADING))
    elif not resume.took_the_checkpoint and resume.saved and not _why_not_taken(resume, searched_all):
        how = "opens none of the files that hold the weights" if resume.read else "never opens that checkpoint"
        yield NotResumed(Subject.LOADING, f"it {how}, and starts again")


def doubt(resume: Resume, searched_all: bool) -> Answer | None:
    """Why the two runs cannot be compared, if they cannot."""
    saving, opened = resume.saving, resume.opened
    if reason := _cannot_follow(resume):
        return unknown("resume_not_followed", f"{NOT_CHECKED}. {reason}")
    if resume.unbroken and (failure := resume.unbroken.fact(Seen.REPLAY_FAILED)):
        text = f'{NOT_CHECKED}: the run that was to write a checkpoint did not finish: "{failure.value}"'
        return unknown("resume_run_failed", f"{text} {_see(Role.UNBROKEN)}", Role.UNBROKEN)
    if saving is None:
        return unknown("resume_not_run", f"{NOT_CHECKED}: the script was not rerun for it.")
    if opened is None or not (resume.saved or resume.took_the_checkpoint):
        return unknown("no_checkpoint", f"{NOT_CHECKED}: {_none_written(saving, searched_all)}")
    why = None if resume.took_the_checkpoint else _why_not_taken(resume, searched_all)
    if opened.error:
        text = f'{NOT_CHECKED}: started again after {checkpoint(resume)}, the script did not finish: "{opened.error}"'
        why = why or (None if resume.took_the_checkpoint else "It had not opened that checkpoint, so check the words.")
        return unknown("resume_run_failed", " ".join(filter(None, [text, why, _see(Role.RESUMED)])), Role.RESUMED)
    if why:
        return unknown(
            "checkpoint_not_taken", f"{NOT_CHECKED}: the script did not resume from {checkpoint(resume)}. {why}"
        )
    return None


def _cannot_follow(resume: Resume) -> str | None:
    runs = filter(None, (resume.unbroken, resume.resumed))
    return next((str(fact.value) for run in runs for fact in run.facts(Seen.UNJUDGEABLE)), None)


def _came_later(resume: Resume) -> bool:
    """It missed a part of its checkpoint that the unbroken run had not yet written."""
    folders = [os.path.dirname(file.path) for file in resume.read]
    later = resume.saving.later if resume.saving else []
    return any(path in later and is_within(path, folders) for path in resume.looked_for)


def _why_not_taken(resume: Resume, searched_all: bool) -> str | None:
    """None if nothing speaks for the script."""
    saving, opened = resume.saving, resume.opened
    assert saving is not None and opened is not None
    if resume.never_written:
        text = f"The words name {shown(resume, resume.never_written)}, which it did not write"
        more = "" if searched_all else f" in {saving.updates} updates"
        return f"{text}{more}. Name a checkpoint that it writes{'' if searched_all else ', or raise steps'}."
    if opened.older:
        return f"It read your {shown(resume, opened.older)} instead. Point the script at an empty folder."
    if searched_all or any(file.path in saving.named for file in resume.saved):
        return None
    folders = [folder for folder in opened.listed if any(is_within(file.path, [folder]) for file in resume.saved)]
    if places := resume.looked_for or folders:
        how = "for" if resume.looked_for else "for another in"
        return f"It looked {how} {shown(resume, places)}, which may be written later. {_save_sooner(saving)}"
    return None


def _none_written(saving: Saving, searched_all: bool) -> str:
    if saving.saved_last:
        return f"the script saved its weights only after the last update that it made. {_save_sooner(saving, True)}"
    first = ", but for one before the first, which cannot tell a resume from a new start" if saving.saved_first else ""
    text = f"no checkpoint was written in {'its ' if searched_all else ''}{saving.updates} updates{first}."
    return f"{text} {_save_sooner(saving, searched_all)}"


def _save_sooner(saving: Saving, searched_all: bool = False) -> str:
    flag = f", with {saving.flags[0]}" if saving.flags else ""
    return f"Let it save sooner{flag}{'' if searched_all else ', or raise steps'}."


def _see(role: Role) -> str:
    return f"See {role}-rank0.log in the cell's folder."
