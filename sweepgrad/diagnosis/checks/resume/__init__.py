"""Does a run that is resumed from a checkpoint go on as the one that was never stopped?"""

from collections.abc import Iterator
from dataclasses import dataclass

from sweepgrad.diagnosis import wording
from sweepgrad.diagnosis.answers import Answer, Difference, Remark, unknown
from sweepgrad.diagnosis.checks.resume import going_on, holdings, loading
from sweepgrad.diagnosis.checks.resume.parts import NotResumed, checkpoint
from sweepgrad.diagnosis.evidence import Evidence
from sweepgrad.diagnosis.evidence.resume import Resume, examples, updates
from sweepgrad.ledger import Role, Seen
from sweepgrad.ledger.resumes import Opened, Subject


@dataclass(frozen=True, kw_only=True)
class OtherResume(Difference):
    parts: list[NotResumed]  # upstream first


def differences(evidence: Evidence) -> Iterator[Difference]:
    resume = evidence.resume
    if resume is None:
        return
    searched_all = evidence.cell.fact(Seen.ENDED) is not None
    parts = list(loading.differences(resume, searched_all))
    if resume.took_the_checkpoint and resume.opened and resume.opened.error:
        earlier = [*holdings.differences(resume), *going_on.of_the_examples(resume)]  # They may have led to it.
        stalled = NotResumed(Subject.LOADING, f'it then did not finish: "{resume.opened.error}"')
        parts = [*earlier, *(parts or [stalled])] if earlier else parts
    elif not parts and not loading.doubt(resume, searched_all):
        parts = _at_first_sight(resume) or list(going_on.of_the_updates(resume) if resume.pairs else ())
    if parts:
        first, *others = parts
        texts = [first.text, *(_with_its_line(part, first.site) for part in others)]
        text = f"started again from {checkpoint(resume)}: {'; '.join(texts)}"
        yield OtherResume(text, resume.step, first.site, first.gap, parts=parts)


def _with_its_line(part: NotResumed, shown: str | None) -> str:
    own, other = ((site or "").partition(" > ")[0] for site in (part.site, shown))
    return f"at {own}, {part.text}" if own and own != other else part.text


def _at_first_sight(resume: Resume) -> list[NotResumed]:
    """The number of updates left follows from the examples, if those differ."""
    parts = [*holdings.differences(resume), *going_on.of_the_examples(resume)]
    explained = any(part.subject in (Subject.EXAMPLES, Subject.WINDOW) for part in parts)
    return parts if explained else [*parts, *going_on.of_the_length(resume)]


def needs_a_second_look(resume: Resume) -> bool:
    """Whether a second resumed run could tell a fault from chance."""
    if not (resume.pairs and resume.took_the_checkpoint) or (resume.opened and resume.opened.error):
        return False
    if any(found.kind in going_on.UNCERTAIN for found in going_on.other_examples(resume).values()):
        return True
    return not _at_first_sight(resume) and updates.follow(resume).gap is not None


def otherwise(evidence: Evidence) -> Answer:
    resume = evidence.resume
    if resume is None:
        return Answer("does not apply", "resume_with is not set")
    if doubt := loading.doubt(resume, evidence.cell.fact(Seen.ENDED) is not None):
        return doubt
    if not resume.pairs or not resume.pairs[0].agrees(Subject.WEIGHTS):
        text = f"{loading.NOT_CHECKED}: after {checkpoint(resume)}, no update of both runs could be compared."
        return unknown("resume_not_compared", text)
    if needs_a_second_look(resume) and not resume.pairs_again:
        again = resume.runs.get(Role.RESUMED_AGAIN)
        opened = again.first(Opened) if again else None
        text = (
            "The resumed run differs in a way that may be chance, and a second one, which was to tell, did not finish"
        )
        quoted = f': "{opened.error}"' if opened and opened.error else "."
        return unknown("resume_run_failed", text + quoted, Role.RESUMED_AGAIN)
    steps = wording.updates(meant.step for _, meant in resume.pairs[0].moments)
    weights = resume.pairs[0].at_the_start(Subject.WEIGHTS)
    detail = f"from {checkpoint(resume)}, over {steps}"
    return Answer("agrees", detail, weights.gap if weights else None, unjudged=list(_blind_spots(resume)))


def _blind_spots(resume: Resume) -> Iterator[Remark]:
    pair, going = resume.pairs[0], updates.follow(resume)
    if not examples.of_examples(pair):
        yield Remark("resume_examples_unseen", "The examples after a resume: no module was seen to be given any.")
    if going.compared == 0 and (going.by_chance or (going.gap and going.gap.outcome != "agrees")):
        yield Remark(
            "resume_by_chance",
            "State that lies in no tensor, such as a counter in the loss: after the resume, other random numbers gave "
            "other gradients. Save and load the generators to have those compared.",
        )
    got, meant = (moment.tensors.get(Subject.COPIES, {}) for moment in pair.moments[0])
    matched = {sketch.tobytes() for name, sketch in meant.items() if name in got}
    names = [
        name for name, sketch in meant.items() if name not in pair.meant[0].idle and sketch.tobytes() not in matched
    ]
    if going.compared and len(pair.own) > 1:  # One that is made later has been compared since.
        names = [name for name in names if name not in pair.own[1].tensors[Subject.COPIES]]
    if names:
        yield Remark(
            "resume_unmatched", f"Whether {wording.listed(names)} are restored: the resumed run began without."
        )
